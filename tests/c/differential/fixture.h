/* How the cases begin and end. Each expects only what Linux guarantees, and so also passes
 * without the library. */
#pragma once

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/param.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "support/support.h"

/* A case that also holds for direct RDMA sockets: no fork, hand-over or kernel-only feature. */
#define DIRECT_CASE(name) TAGGED_CASE(name, "direct")

/* A case for a fault that the library once had. No quick share of the suite leaves it out. */
#define REGRESSION(name) TAGGED_CASE(name, "regression")
#define DIRECT_REGRESSION(name) TAGGED_CASE(name, "direct regression")

/* A case of recall, or of calls that the hooks do not see. Direct RDMA sockets have neither. */
#define RECALL_CASE(name) TAGGED_CASE(name, "on-request lane recall")

/* A case that holds for the kernel and for shared memory, but not for RDMA. */
#define LANE_CASE(name) TAGGED_CASE(name, "on-request lane")

#define COUNT(array) (sizeof(array) / sizeof *(array))

enum {
    UNREAD = 1000,
    MESSAGE = 300,
    /* More than the ring holds. */
    BULK = 1536 * 1024,
    /* More ping-pongs than a promotion needs calls. A link also needs time: see `awaits_promotion`. */
    BUSY_ROUNDS = 1000,
    SHORT_WAIT_MS = 30,
    /* A wait that must end by an event. */
    LONG_WAIT_MS = 20000,
};

/* A connection on the fast path, with UNREAD bytes waiting there in each direction. */
struct pair pair_with_unread(void);

/* The condition of a loop that must last through a promotion: BUSY_ROUNDS, and then until the
 * expected path has carried bytes each way. */
bool awaits_promotion(int fd, int round);

/* The ends of a case. Each verifies what is unread and that traffic still flows. */
void finish_fast(struct pair *pair);
void finish_fast_again(
    struct pair *pair); /* after a fork, which leaves the fast path for a while */
void finish_on_any_path(struct pair *pair); /* after a call that may demote */

void ping_pong(struct pair *pair, int rounds);

/* Sends, and waits until everything sent so far has arrived. */
void deliver(struct end *from, struct end *to, size_t length);

/* Sends without blocking until that fails with EAGAIN. */
void fill_until_full(struct end *end);

void expect_nothing_to_read(int fd);
void expect_end_of_file(int fd);
/* Nobody can tell whether a killed peer's bytes have all arrived on a link that was busy, so a reset
 * comes first then. */
void expect_end_after_kill(int fd);

int unread_count(int fd);
void set_nonblocking(int fd, bool enabled);
void set_option(int fd, int level, int name, int value);
int get_option(int fd, int level, int name);
void set_timeout(int fd, int name, int milliseconds);
short poll_one(int fd, short events, int timeout_ms);

#define IN_CHILD(statements)              \
    ({                                    \
        pid_t child_ = CHECK_OK(fork());  \
        if (child_ == 0) {                \
            statements;                   \
            exit(EXIT_SUCCESS);           \
        }                                 \
        child_;                           \
    })

/* Counts deliveries of a signal in `signals_seen`. */
extern volatile sig_atomic_t signals_seen;
void count_signal(int signal, int flags);
void block_signal(int signal);

/* Runs `action` in a new thread, as soon as the calling thread sleeps. */
pthread_t once_asleep(void (*action)(void *), void *argument);
void join(pthread_t thread);

/* Actions for once_asleep. */
void send_message(void *end);
void send_bulk(void *end);
void receive_bulk(void *end);
void drain_pair(void *pair);
void shut_down_writing(void *end);
void interrupt_main_thread(void *unused); /* with SIGUSR1 */
