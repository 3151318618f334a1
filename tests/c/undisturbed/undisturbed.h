/* Programs that do unusual things with signals, stacks, memory, clocks and limits. */
#pragma once

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/support.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))

/* More ping-pongs than any promotion needs. */
enum { BUSY_ROUNDS = 400, MESSAGE = 100 };

static inline void handle(int signal, void (*handler)(int), int flags)
{
    CHECK_OK(
        sigaction(signal, &(struct sigaction){.sa_handler = handler, .sa_flags = flags}, NULL));
}

/* Zero stops the timer. */
static inline void alarm_every(long microseconds)
{
    CHECK_OK(setitimer(ITIMER_REAL, &(struct itimerval){{0, microseconds}, {0, microseconds}}, 0));
}

static inline void set_limit(int resource, rlim_t limit)
{
    CHECK_OK(setrlimit(resource, &(struct rlimit){limit, limit}));
}

/* Under the library, the socket is on TCP for this reason. */
static inline void check_tcp_reason(int fd, const char *reason)
{
    struct path_info info = path_info(fd);
    if (path_library_loaded() && (info.path != PATH_TCP || strcmp(info.reason, reason) != 0))
        FAIL("expected TCP for %s, got path %u for '%s'", reason, info.path, info.reason);
}
