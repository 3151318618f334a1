#include <stdlib.h>
#include <string.h>

#include "sequence.h"
#include "support/check.h"

#define AS_NAME(name, weight, sizing) #name,
static const char *const names[] = {ACTIONS(AS_NAME)};

void step_print(const struct step *step, FILE *output)
{
    fprintf(output, "%s %c", names[step->action], "ab"[step->end]);
    if (step->size)
        fprintf(output, " size=%u", step->size);
    if (step->slot)
        fprintf(output, " slot=%u", step->slot);
    if (step->pieces != 1)
        fprintf(output, " pieces=%u", step->pieces);
    if (step->wait)
        fputs(" wait", output);
}

void sequence_print(const struct sequence *sequence, FILE *output)
{
    for (size_t i = 0; i < sequence->length; i++) {
        fputs(i ? "; " : "", output);
        step_print(&sequence->steps[i], output);
    }
}

static enum action action_named(const char *name)
{
    for (enum action action = 0; action < ACTION_COUNT; action++)
        if (strcmp(names[action], name) == 0)
            return action;
    FAIL("no action is named %s", name);
}

static struct step step_parse(const char *name, char *words)
{
    struct step step = {.action = action_named(name), .pieces = 1};
    for (char *word; (word = strtok_r(words, " ", &words));) {
        if (strcmp(word, "a") == 0 || strcmp(word, "b") == 0)
            step.end = word[0] - 'a';
        else if (strcmp(word, "wait") == 0)
            step.wait = true;
        else if (sscanf(word, "size=%u", &step.size) != 1 &&
                 sscanf(word, "slot=%u", &step.slot) != 1 &&
                 sscanf(word, "pieces=%u", &step.pieces) != 1)
            FAIL("cannot read %s", word);
    }
    CHECK_LE(step.size, MAX_SIZE);
    CHECK_LT(step.slot, SLOTS);
    CHECK(step.pieces >= 1 && step.pieces <= MAX_PIECES);
    return step;
}

struct sequence sequence_parse(const char *text)
{
    struct sequence sequence = {0};
    char *copy = strdup(text), *rest = copy;
    CHECK(copy);
    for (char *words; (words = strsep(&rest, ";"));) {
        const char *name = strtok_r(words, " ", &words);
        if (!name)
            continue;
        CHECK_LT(sequence.length, MAX_STEPS);
        sequence.steps[sequence.length++] = step_parse(name, words);
    }
    free(copy);
    return sequence;
}
