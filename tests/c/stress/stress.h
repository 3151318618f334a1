/* Lock-step rounds between two processes.
 *
 * The workers are threads of one process. The driver, in another, gives each of them one reason to
 * wake and then stays silent until all have reported. The two keep step through shared memory, so
 * neither later traffic nor the driver's own completions can rescue a thread that missed its
 * wake-up: the round stalls. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include "support/support.h"

enum { MAX_SOCKETS = 16, MAX_WORKERS = 64, MAX_WATCHED = 2 };

/* Enough for each kind of round to come up, however short the time allowed. */
enum { FEWEST_ROUNDS = 50 };

enum method { BLOCKING, POLL, SELECT, EPOLL_LEVEL, EPOLL_EDGE, EPOLL_ONESHOT, EPOLL_CTL };

struct scenario {
    int sockets;
    int readers; /* Each takes one byte in a round. Reader i starts at socket i % sockets. */
    int watched; /* Consecutive sockets that one reader waits on. */
    int writers; /* Each fills socket 0, waits for room and sends one more byte. */
    int senders; /* Each sends one byte on socket 0 without waiting. */
    bool
        all_asleep; /* The driver acts only on sleeping workers, and readers are the last to run. */
};

/* A number that only grows, and that other threads and processes can wait for. */
struct counter {
    _Alignas(64) _Atomic uint32_t value;
    _Atomic uint32_t sleepers;
};

/* What the two processes share. */
struct stage {
    struct counter listening, told, ready, round, filled, read, written, finished;
    _Atomic uint32_t last_round; /* 0 until the driver has chosen it. */
    _Atomic uint64_t bytes_due;  /* What the driver must receive in this round. */
    _Atomic uint64_t sent_at, drained_at, worst_delay;
    _Atomic pid_t threads[MAX_WORKERS];
    struct address address;
};

struct run {
    struct scenario scenario;
    enum method method;
    uint32_t rounds;
    uint32_t duration_ms; /* Ends the run before `rounds` have passed. */
    uint64_t seed;
    uint64_t jitter_scale;
    uint64_t fast_bytes; /* Carried by the fast path during the rounds. */
    struct stage *stage;
    int sockets[MAX_SOCKETS];
};

/* pace.c */
extern uint64_t counter_spin_ns;
uint64_t clock_ns(void);
void jitter(const struct run *run, struct random *random);
void pin_to_cpu(int rank);
void counter_raise(struct counter *counter);
void counter_await(struct counter *counter, uint32_t value);
bool counter_reaches(struct counter *counter, uint32_t value, unsigned seconds);

/* links.c */
void accept_links(struct run *run);
void connect_links(struct run *run);
void settle_links(const struct run *run, bool leads);
uint64_t path_bytes(const struct run *run);

/* waiter.c */
struct waiter {
    enum method method;
    bool writing;
    int sockets[MAX_WATCHED];
    int count;
    int epoll;
    _Atomic bool disarmed; /* EPOLL_CTL: another thread must arm it before it can wake. */
    bool removed;
};
void waiter_open(struct waiter *waiter);
int waiter_wait(struct waiter *waiter);
void waiter_disarm(struct waiter *waiter, bool remove);
void waiter_arm(struct waiter *waiter);
void waiter_close(struct waiter *waiter);

/* workers.c */
void start_workers(struct run *run);
void join_workers(struct run *run);

/* driver.c */
void drive(struct run *run);

/* run.c */
void run_scenario(struct scenario scenario, enum method method);
