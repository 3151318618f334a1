#include <string.h>

#include "sequence.h"

typedef bool (*oracle)(const struct sequence *);

static bool remove_steps(struct sequence *sequence, size_t first, size_t count, oracle fails)
{
    struct sequence shorter = *sequence;
    shorter.length -= count;
    memmove(&shorter.steps[first], &shorter.steps[first + count],
            (shorter.length - first) * sizeof *shorter.steps);
    if (!fails(&shorter))
        return false;
    *sequence = shorter;
    return true;
}

static bool remove_runs(struct sequence *sequence, oracle fails)
{
    size_t before = sequence->length;
    for (size_t count = (before + 1) / 2; count > 0; count /= 2)
        for (size_t first = 0; first + count <= sequence->length;)
            if (!remove_steps(sequence, first, count, fails))
                first += count;
    return sequence->length < before;
}

/* Lowers `*field`, which lies within the sequence. */
static bool lower(struct sequence *sequence, unsigned *field, unsigned value, oracle fails)
{
    unsigned before = *field;
    if (value >= before)
        return false;
    *field = value;
    if (fails(sequence))
        return true;
    *field = before;
    return false;
}

static void simplify(struct sequence *sequence, struct step *step, oracle fails)
{
    lower(sequence, &step->slot, 0, fails);
    lower(sequence, &step->pieces, 1, fails);
    if (!lower(sequence, &step->size, 1, fails))
        while (step->size > 3 && lower(sequence, &step->size, step->size / 2, fails)) {
        }
    if (step->wait) {
        step->wait = false;
        step->wait = !fails(sequence);
    }
}

void sequence_shrink(struct sequence *sequence, oracle fails)
{
    do {
        while (remove_runs(sequence, fails)) {
        }
        for (size_t i = 0; i < sequence->length; i++)
            simplify(sequence, &sequence->steps[i], fails);
    } while (remove_runs(sequence, fails));
}
