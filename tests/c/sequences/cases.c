/* Random call sequences, checked against a model of TCP.
 *
 *   sequences --role seeds FIRST COUNT     run generated sequences; shrink the first failure
 *   sequences --role print SEED            show one
 *   sequences --role replay 'TEXT'         run a printed one
 *
 * Under the library, set RSRS_PROMOTE_AFTER to a few calls, so that promotion can start within a
 * sequence. The cases here test the machinery itself. */
#include <stdlib.h>
#include <string.h>

#include "driver.h"
#include "support/support.h"

static uint64_t number(const char *text)
{
    char *rest = NULL;
    uint64_t value = text ? strtoull(text, &rest, 10) : 0;
    if (!text || rest == text || *rest)
        FAIL("expected a number");
    return value;
}

ROLE(seeds)
{
    uint64_t first = number(arguments[0]);
    run_seeds(first, number(arguments[1]));
}

ROLE(print)
{
    struct sequence sequence = sequence_generate(number(arguments[0]));
    sequence_print(&sequence, stdout);
    putchar('\n');
}

ROLE(replay)
{
    CHECK(arguments[0]);
    struct sequence sequence = sequence_parse(arguments[0]);
    run_sequence(&sequence);
}

static char *text_of(const struct sequence *sequence)
{
    char *text;
    size_t length;
    FILE *output = open_memstream(&text, &length);
    sequence_print(sequence, output);
    CHECK_EQ(fclose(output), 0);
    return text;
}

CASE(printed_sequences_read_back)
{
    for (uint64_t seed = 0; seed < 100; seed++) {
        struct sequence sequence = sequence_generate(seed);
        char *text = text_of(&sequence);
        struct sequence parsed = sequence_parse(text);
        free(text);
        CHECK_EQ(parsed.length, sequence.length);
        for (size_t i = 0; i < parsed.length; i++) {
            const struct step *left = &parsed.steps[i], *right = &sequence.steps[i];
            CHECK(left->action == right->action && left->end == right->end &&
                  left->size == right->size && left->slot == right->slot &&
                  left->pieces == right->pieces && left->wait == right->wait);
        }
    }
}

CASE(lost_byte_is_noticed_and_shrunk)
{
    /* The half-close makes the loss show as a short stream, which is quicker than a hang. */
    struct sequence sequence = sequence_parse(
        "dup a slot=2; write b size=90 wait; poll a wait; writev a size=5000 slot=2 pieces=7; "
        "epoll_edge b; shutdown a; fionread b; steal b; peek a size=9; epoll_wait b wait");
    CHECK(shrink_failure(&sequence, INT64_MAX));
    char *text = text_of(&sequence);
    if (sequence.length > 3 || !strstr(text, "writev a size=1;") || !strstr(text, "steal b"))
        FAIL("shrunk to: %s", text);
    free(text);
}
