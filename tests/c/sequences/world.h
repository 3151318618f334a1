/* The real connection that a sequence runs on, beside its model. */
#pragma once

#include "model.h"
#include "sequence.h"
#include "support/support.h"

struct holder {
    int fds[SLOTS]; /* the first stays open for as long as the end does; the others may be -1 */
    int epoll;
    bool nonblocking;
};

/* A forked child that holds both ends, and runs steps whenever it is woken. */
struct sleeper {
    pid_t process; /* zero if there is none */
    int channel;
    bool has_woken;
};

struct totals {
    uint64_t sequences, fast_sequences, steps, sends, fast_sends, bytes, fast_bytes;
};

/* Lives in shared memory, since forked children carry on with it. */
struct world {
    struct model model;
    struct holder holders[2];
    uint64_t key;
    bool in_short_lived_child;
    struct sleeper sleeper;
    bool has_recent_subprocess; /* one has run since the last promotion */
    bool handed_over;
    bool must_be_fast; /* promoted, and nothing has happened since that may demote */
    bool was_fast;
    const struct sequence *sequence;
    size_t next_step;
    unsigned hang_seconds;
    struct totals totals;
};

extern struct world *world;

/* The step's duplicate if that is open, or else the end's first descriptor. */
int world_fd(const struct step *step);
void world_set_nonblocking(unsigned end, bool nonblocking);

/* In this process only, so the holder keeps its numbers. */
void world_close_descriptors(unsigned end);

/* The streams at the model's positions. */
struct stream world_outbound(unsigned end);
struct stream world_inbound(unsigned end);

/* Runs a sequence on a new connection. Ends the process at the first difference from the model. */
void world_run(const struct sequence *sequence);

/* For steps that fork. */
void world_run_steps(size_t count);
void world_finish(void);

#define AS_DECLARATION(name, weight, sizing) void do_##name(const struct step *step);
ACTIONS(AS_DECLARATION)
