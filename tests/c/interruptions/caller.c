/* The thread that makes the call. */
#include <fcntl.h>
#include <linux/futex.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/select.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "scene.h"

static _Thread_local struct caller *self;

struct caller *caller_self(void)
{
    return self;
}

bool is_wait(enum call call)
{
    return call == POLL || call == SELECT || call == EPOLL_WAIT;
}

static int64_t cpu_us(pthread_t thread)
{
    clockid_t clock;
    struct timespec used;
    if (pthread_getcpuclockid(thread, &clock) != 0 || clock_gettime(clock, &used) != 0)
        FAIL("the call did not block");
    return used.tv_sec * INT64_C(1000000) + used.tv_nsec / 1000;
}

static long receive_byte(struct caller *caller)
{
    char byte;
    long result = recv(caller->fd, &byte, 1, 0);
    if (result == 1)
        stream_consume(&caller->end->in, &byte, 1);
    return result;
}

static long send_byte(struct caller *caller)
{
    char byte;
    stream_fill(&caller->end->out, &byte, 1);
    long result = send(caller->fd, &byte, 1, MSG_NOSIGNAL);
    if (result == 1)
        caller->end->out.offset++;
    return result;
}

static long call_poll(struct caller *caller)
{
    struct pollfd entry = {.fd = caller->fd, .events = POLLIN};
    long result = poll(&entry, 1, caller->timeout_ms ?: -1);
    caller->events = entry.revents;
    return result;
}

static long call_select(struct caller *caller)
{
    fd_set readable;
    FD_ZERO(&readable);
    FD_SET(caller->fd, &readable);
    struct timeval limit = {caller->timeout_ms / 1000, caller->timeout_ms % 1000 * 1000};
    return select(caller->fd + 1, &readable, NULL, NULL, caller->timeout_ms ? &limit : NULL);
}

static long call_epoll_wait(struct caller *caller)
{
    struct epoll_event event = {0};
    long result = epoll_wait(caller->epoll, &event, 1, caller->timeout_ms ?: -1);
    caller->events = event.events;
    return result;
}

static long make_call(struct caller *caller)
{
    switch (caller->call) {
    case RECV:
        return receive_byte(caller);
    case SEND:
        return send_byte(caller);
    case ACCEPT:
        return accept(caller->fd, NULL, NULL);
    case CONNECT:
        return connect(caller->fd, SOCKADDR(&caller->address), caller->address.length);
    case POLL:
        return call_poll(caller);
    case SELECT:
        return call_select(caller);
    case EPOLL_WAIT:
        return call_epoll_wait(caller);
    }
    FAIL("unknown call");
}

static void note_cancellation(void *unused)
{
    (void)unused;
    self->phase = CANCELLED;
}

static void call_or_jump(void)
{
    if (sigsetjmp(self->way_out, 1)) {
        self->phase = JUMPED;
        return;
    }
    self->cpu_us_at_call = cpu_us(pthread_self());
    self->phase = CALLING;
    self->result = make_call(self);
    self->error = errno;
    self->phase = RETURNED;
}

static void *run(void *caller)
{
    self = caller;
    /* Opened now, so that looking at the thread never reuses the number of a closed socket. */
    self->stat_file = CHECK_OK(open("/proc/thread-self/stat", O_RDONLY));
    self->syscall_file = CHECK_OK(open("/proc/thread-self/syscall", O_RDONLY));
    pthread_cleanup_push(note_cancellation, NULL);
    call_or_jump();
    pthread_cleanup_pop(0);
    /* Ending the thread runs any cleanup handler that a longjmp has wrongly left registered. */
    pthread_exit(NULL);
}

/* A thread also sleeps while it waits for a lock, perhaps before its call has begun. Valgrind's
 * lock is a pipe or a private futex, and none of the calls here sleeps on either. */
static bool is_asleep(const struct caller *caller)
{
    char stat[512] = "", call[256] = "";
    long number;
    unsigned long operation;
    if (pread(caller->stat_file, stat, sizeof stat - 1, 0) <= 0 || strrchr(stat, ')')[2] != 'S' ||
        pread(caller->syscall_file, call, sizeof call - 1, 0) <= 0 ||
        sscanf(call, "%ld %*x %lx", &number, &operation) != 2)
        return false;
    return number >= 0 && number != SYS_read &&
           !(number == SYS_futex && operation & FUTEX_PRIVATE_FLAG);
}

bool caller_await_blocked(struct caller *caller)
{
    /* Far longer than a thread needs to enter the call, even in an emulated guest. */
    int64_t spun_us = path_expected() == PATH_RDMA ? 50000 : 5000;
    bool long_spin = (int64_t)setting_number("RSRS_SPIN_US", 0) > spun_us;
    for (;; usleep(200)) {
        if (caller->phase == STARTING)
            continue;
        bool asleep = is_asleep(caller);
        if (caller->phase != CALLING) {
            errno = caller->error;
            FAIL("the call is not blocked: it returned %ld", caller->result);
        }
        if (asleep)
            return false;
        if (long_spin && cpu_us(caller->thread) - caller->cpu_us_at_call > spun_us)
            return true;
    }
}

void caller_launch(struct caller *caller)
{
    caller->phase = STARTING;
    CHECK_EQ(pthread_create(&caller->thread, NULL, run, caller), 0);
}

void caller_start(struct caller *caller)
{
    caller_launch(caller);
    caller_await_blocked(caller);
}

void caller_join(struct caller *caller, enum phase expected)
{
    void *value;
    CHECK_EQ(pthread_join(caller->thread, &value), 0);
    CHECK_OK(close(caller->stat_file));
    CHECK_OK(close(caller->syscall_file));
    CHECK_EQ(caller->phase, expected);
    CHECK(value == (expected == CANCELLED ? PTHREAD_CANCELED : NULL));
}

void caller_expect_error(struct caller *caller, int error)
{
    caller_join(caller, RETURNED);
    CHECK_EQ(caller->result, -1);
    CHECK_EQ(caller->error, error);
}
