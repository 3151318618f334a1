/* Waiting costs nothing: no timer wakes a sleeper, and neither does another socket's traffic. */
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/select.h>
#include <unistd.h>

#include "lifecycle.h"

enum { POLLERS = 32 };

struct sleeper {
    struct end end;
    const char *call;
    pthread_t thread;
    _Atomic pid_t id;
};

static void wait_in_epoll(int fd)
{
    struct epoll_event event = {.events = EPOLLIN};
    int epoll = CHECK_OK(epoll_create1(0));
    CHECK_OK(epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event));
    CHECK_EQ(epoll_wait(epoll, &event, 1, -1), 1);
    CHECK_OK(close(epoll));
}

static void wait_in_select(int fd)
{
    fd_set readable;
    FD_ZERO(&readable);
    FD_SET(fd, &readable);
    CHECK_EQ(select(fd + 1, &readable, NULL, NULL, NULL), 1);
}

static void *sleep_until_byte(void *argument)
{
    struct sleeper *self = argument;
    self->id = gettid();
    if (strcmp(self->call, "poll") == 0)
        CHECK_EQ(poll(&(struct pollfd){self->end.fd, POLLIN, 0}, 1, -1), 1);
    else if (strcmp(self->call, "select") == 0)
        wait_in_select(self->end.fd);
    else if (strcmp(self->call, "epoll") == 0)
        wait_in_epoll(self->end.fd);
    else
        CHECK(strcmp(self->call, "recv") == 0);
    end_receive(&self->end, 1);
    return NULL;
}

static void put_to_sleep(struct sleeper *sleeper, const struct address *address, const char *call)
{
    sleeper->end = echoed_end(connect_to(address), (uintptr_t)sleeper);
    sleeper->call = call;
    warm_up(&sleeper->end);
    CHECK_EQ(pthread_create(&sleeper->thread, NULL, sleep_until_byte, sleeper), 0);
    while (sleeper->id == 0)
        sched_yield();
    await_asleep(sleeper->id);
}

static void wake_and_close(struct sleeper *sleeper)
{
    end_send(&sleeper->end, 1);
    CHECK_EQ(pthread_join(sleeper->thread, NULL), 0);
    CHECK_PATH(sleeper->end.fd);
    warm_up(&sleeper->end);
    CHECK_OK(close(sleeper->end.fd));
}

static long switches_of(const struct sleeper *sleepers, int count)
{
    long total = 0;
    for (int i = 0; i < count; i++)
        total += thread_switches(sleepers[i].id);
    return total;
}

/* The last completions of the warm-up may arrive after a thread has gone to sleep. */
static void await_stillness(const struct sleeper *sleepers, int count)
{
    for (int tries = 0; tries < 50; tries++) {
        long before = switches_of(sleepers, count);
        for (int i = 0; i < count; i++)
            await_asleep(sleepers[i].id);
        usleep(200000);
        if (switches_of(sleepers, count) == before)
            return;
    }
    FAIL("idle threads keep waking");
}

/* Run under `strace -f`, it shows nothing between the two marks but this thread's one sleep. */
CASE(idle_waits)
{
    static const char *const calls[] = {"poll", "select", "epoll", "recv"};
    enum { COUNT = sizeof calls / sizeof *calls };
    static struct sleeper sleepers[COUNT];
    struct address address;
    pid_t peer = start_echo_process(&address, COUNT);
    for (int i = 0; i < COUNT; i++)
        put_to_sleep(&sleepers[i], &address, calls[i]);
    await_stillness(sleepers, COUNT);

    unsigned seconds = setting_number("TEST_IDLE_SECONDS", 2);
    long before = switches_of(sleepers, COUNT);
    mark_trace("begin");
    sleep(seconds);
    mark_trace("end");
    CHECK_EQ(switches_of(sleepers, COUNT), before);

    for (int i = 0; i < COUNT; i++)
        wake_and_close(&sleepers[i]);
    await_success(peer);
}

/* Prints the cost; whether any is allowed depends on RSRS_GATE. */
CASE(idle_pollers_beside_traffic)
{
    static struct sleeper pollers[POLLERS];
    long trips = setting_number("TEST_ROUND_TRIPS", 200);
    struct address address;
    pid_t peer = start_echo_process(&address, POLLERS + 1);
    struct end busy = echoed_end(connect_to(&address), 0);
    warm_up(&busy);
    int64_t start = now_us();
    for (long i = 0; i < trips; i++)
        round_trip(&busy, 64);
    int64_t alone_us = now_us() - start;

    for (int i = 0; i < POLLERS; i++)
        put_to_sleep(&pollers[i], &address, "poll");
    await_stillness(pollers, POLLERS);
    long before = switches_of(pollers, POLLERS);
    start = now_us();
    for (long i = 0; i < trips; i++)
        round_trip(&busy, 64);
    int64_t beside_us = now_us() - start;
    printf("round_trips=%ld poller_switches=%ld us_per_trip_alone=%ld us_per_trip_beside=%ld\n",
           trips, switches_of(pollers, POLLERS) - before, alone_us / trips, beside_us / trips);

    CHECK_PATH(busy.fd);
    warm_up(&busy);
    CHECK_OK(close(busy.fd));
    for (int i = 0; i < POLLERS; i++)
        wake_and_close(&pollers[i]);
    await_success(peer);
}
