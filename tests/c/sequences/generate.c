#include "sequence.h"
#include "support/random.h"

enum { RING_BYTES = 512 * 1024, RING_RECORDS = 128 };

#define AS_ODDS(name, weight, sizing) {weight, sizing},
static const struct {
    unsigned weight;
    enum sizing sizing;
} odds[] = {ACTIONS(AS_ODDS)};

static enum action draw_action(struct random *random)
{
    unsigned total = 0;
    for (enum action action = 0; action < ACTION_COUNT; action++)
        total += odds[action].weight;
    enum action action = 0;
    for (unsigned ticket = random_below(random, total); ticket >= odds[action].weight; action++)
        ticket -= odds[action].weight;
    return action;
}

static unsigned draw_bytes(struct random *random)
{
    unsigned percent = random_below(random, 100);
    if (percent < 4)
        return 0;
    if (percent < 50)
        return random_between(random, 1, 70);
    if (percent < 84)
        return random_between(random, 1, 5000);
    if (percent < 92)
        return (1u << random_between(random, 6, 16)) + random_between(random, 0, 2) - 1;
    if (percent < 98)
        return random_between(random, 1, 100000);
    if (percent < 99)
        return random_between(random, RING_BYTES - 70, RING_BYTES + 70);
    return random_between(random, 1, MAX_SIZE);
}

static unsigned draw_size(struct random *random, enum sizing sizing)
{
    switch (sizing) {
    case BYTES:
        return draw_bytes(random);
    case REPEATS:
        return random_between(random, 1, random_one_in(random, 4) ? RING_RECORDS + 40 : 12);
    case STEPS:
        return random_below(random, 8);
    default:
        return 0;
    }
}

static struct step draw_step(struct random *random)
{
    /* One statement each, because C leaves the order within an initializer open. */
    struct step step = {.action = draw_action(random)};
    step.end = random_below(random, 2);
    step.size = draw_size(random, odds[step.action].sizing);
    step.slot = random_below(random, SLOTS);
    step.pieces = random_one_in(random, 30) ? MAX_PIECES : random_between(random, 1, 9);
    step.wait = random_one_in(random, 2);
    return step;
}

/* A step that waits may take 200 ms, so those are rare. */
static void add_unseen_steps(struct random *random, struct step *steps, size_t count)
{
    for (struct step *step = steps; step < steps + count; step++) {
        unsigned ticket = random_below(random, 1000);
        if (ticket >= 110)
            continue;
        step->action = ticket < 2 ? DO_unseen_poll : ticket < 17 ? DO_unseen_close : ticket < 32 ? DO_kill : DO_unseen_read;
        step->size = draw_size(random, odds[step->action].sizing);
        step->wait &= step->action != DO_unseen_read || random_one_in(random, 16);
    }
}

/* The first sleeper is often forked before the promotion. */
static void add_sleeper_steps(struct random *random, struct sequence *sequence, size_t promotion)
{
    static const enum action actions[] = {
        DO_wake_sleeper, DO_wake_sleeper, DO_wake_sleeper, DO_wake_sleeper, DO_sleeper,
        DO_sleeper,      DO_end_sleeper,  DO_end_sleeper,  DO_promote,      DO_promote,
        DO_subprocess,
    };
    size_t first = random_below(random, promotion + 3);
    for (size_t i = first; i < sequence->length; i++) {
        struct step *step = &sequence->steps[i];
        if (i == first && i != promotion)
            step->action = DO_sleeper;
        else if (i > promotion && random_one_in(random, 6))
            step->action = actions[random_below(random, sizeof actions / sizeof *actions)];
        else
            continue;
        step->size = draw_size(random, odds[step->action].sizing);
    }
}

struct sequence sequence_generate(uint64_t seed)
{
    struct random random = random_seeded(seed);
    struct sequence sequence = {.length = random_between(&random, 8, MAX_STEPS)};
    for (size_t i = 0; i < sequence.length; i++)
        sequence.steps[i] = draw_step(&random);
    /* Before this point, the calls so far decide whether and when promotion starts. */
    size_t point = random_below(&random, sequence.length / 2);
    sequence.steps[point] = (struct step){.action = DO_promote, .pieces = 1};
    if (seed >= FIRST_SEED_WITH_SLEEPERS)
        add_sleeper_steps(&random, &sequence, point);
    else if (seed >= FIRST_SEED_WITH_UNSEEN_STEPS)
        add_unseen_steps(&random, sequence.steps + point + 1, sequence.length - point - 1);
    return sequence;
}
