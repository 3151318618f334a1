/* A sequence of calls on the two ends, a and b, of one connection.
 *
 * Any list of steps is valid: a step that would block for ever does not wait, and one that cannot
 * apply is skipped. So steps can be dropped freely when shrinking. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

enum { MAX_STEPS = 64, MAX_SIZE = 700 * 1024, MAX_PIECES = 1024 };

/* What a step's size means, and so how it is drawn. */
enum sizing { NO_SIZE, BYTES, REPEATS, STEPS };

/* X(name, weight, sizing) */
#define ACTIONS(X)                 \
    X(write, 80, BYTES)            \
    X(send, 80, BYTES)             \
    X(writev, 40, BYTES)           \
    X(sendmsg, 40, BYTES)          \
    X(sendmmsg, 15, BYTES)         \
    X(sendfile, 15, BYTES)         \
    X(burst, 8, REPEATS)           \
    X(read, 70, BYTES)             \
    X(recv, 60, BYTES)             \
    X(readv, 30, BYTES)            \
    X(recvmsg, 30, BYTES)          \
    X(peek, 30, BYTES)             \
    X(waitall, 25, BYTES)          \
    X(trunc, 10, BYTES)            \
    X(drain, 50, NO_SIZE)          \
    X(fionread, 35, NO_SIZE)       \
    X(settle, 25, NO_SIZE)         \
    X(concurrent, 8, BYTES)        \
    X(poll, 40, NO_SIZE)           \
    X(poll_out, 10, NO_SIZE)       \
    X(select, 25, NO_SIZE)         \
    X(epoll_level, 15, NO_SIZE)    \
    X(epoll_edge, 25, NO_SIZE)     \
    X(epoll_oneshot, 15, NO_SIZE)  \
    X(epoll_delete, 5, NO_SIZE)    \
    X(epoll_wait, 100, NO_SIZE)    \
    X(dup, 20, NO_SIZE)            \
    X(close_dup, 8, NO_SIZE)       \
    X(fork, 6, STEPS)              \
    X(move_to_child, 3, NO_SIZE)   \
    X(fdopen, 1, NO_SIZE)          \
    X(scm_rights, 1, NO_SIZE)      \
    X(dup_to_stdin, 1, NO_SIZE)    \
    X(shutdown, 7, NO_SIZE)        \
    X(close, 5, NO_SIZE)           \
    X(chatter, 10, REPEATS)        \
    X(promote, 5, NO_SIZE)         \
    X(idle, 4, NO_SIZE)            \
    X(unseen_read, 0, BYTES)       \
    X(unseen_poll, 0, NO_SIZE)     \
    X(unseen_close, 0, NO_SIZE)    \
    X(kill, 0, BYTES)              \
    X(sleeper, 0, NO_SIZE)         \
    X(wake_sleeper, 0, STEPS)      \
    X(end_sleeper, 0, NO_SIZE)     \
    X(subprocess, 0, NO_SIZE)      \
    X(steal, 0, NO_SIZE)

#define AS_ENUM(name, weight, sizing) DO_##name,
enum action { ACTIONS(AS_ENUM) ACTION_COUNT };

struct step {
    enum action action;
    unsigned end;    /* 0 for a, 1 for b */
    unsigned size;
    unsigned slot;   /* which of the end's duplicates to use, or to make */
    unsigned pieces; /* of a vector */
    bool wait;       /* block, if the call is sure to return */
};

enum { SLOTS = 3 };

struct sequence {
    size_t length;
    struct step steps[MAX_STEPS];
};

/* From the first of these seeds on, sequences also have the steps of unseen_steps.c. From the
 * second on, they have sleeping holders and subprocesses instead. */
enum { FIRST_SEED_WITH_UNSEEN_STEPS = 1000000, FIRST_SEED_WITH_SLEEPERS = 2000000 };

struct sequence sequence_generate(uint64_t seed);

/* The text form reads "promote a; writev b size=10 pieces=3; recv a size=4 slot=1 wait". */
struct sequence sequence_parse(const char *text);
void sequence_print(const struct sequence *sequence, FILE *output);
void step_print(const struct step *step, FILE *output);

/* Removes and simplifies steps for as long as the sequence still `fails`. */
void sequence_shrink(struct sequence *sequence, bool (*fails)(const struct sequence *));
