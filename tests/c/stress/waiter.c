/* One thread's way of waiting for its sockets. No wait has a timeout. */
#include <sys/epoll.h>

#include "api.h"
#include "stress.h"

static void control(struct waiter *waiter, int operation, int socket, bool armed)
{
    struct epoll_event event = {.data.fd = socket};
    if (armed)
        event.events = waiter->writing ? EPOLLOUT : EPOLLIN;
    if (waiter->method == EPOLL_EDGE)
        event.events |= EPOLLET;
    if (waiter->method == EPOLL_ONESHOT)
        event.events |= EPOLLONESHOT;
    CHECK_EQ(epoll_ctl(waiter->epoll, operation, socket, &event), 0);
}

static void control_all(struct waiter *waiter, int operation, bool armed)
{
    for (int i = 0; i < waiter->count; i++)
        control(waiter, operation, waiter->sockets[i], armed);
}

void waiter_open(struct waiter *waiter)
{
    if (waiter->method < EPOLL_LEVEL)
        return;
    waiter->epoll = epoll_create1(0);
    CHECK(waiter->epoll >= 0);
    control_all(waiter, EPOLL_CTL_ADD, true);
}

void waiter_close(struct waiter *waiter)
{
    if (waiter->method >= EPOLL_LEVEL)
        CHECK_EQ(close(waiter->epoll), 0);
}

void waiter_disarm(struct waiter *waiter, bool remove)
{
    control_all(waiter, remove ? EPOLL_CTL_DEL : EPOLL_CTL_MOD, false);
    waiter->removed = remove;
    waiter->disarmed = true;
}

void waiter_arm(struct waiter *waiter)
{
    waiter->disarmed = false;
    control_all(waiter, waiter->removed ? EPOLL_CTL_ADD : EPOLL_CTL_MOD, true);
}

static int wait_in_poll(struct waiter *waiter)
{
    short events = waiter->writing ? POLLOUT : POLLIN;
    struct pollfd entries[MAX_WATCHED];
    for (int i = 0; i < waiter->count; i++)
        entries[i] = (struct pollfd){waiter->sockets[i], events, 0};
    CHECK(API(poll)(entries, waiter->count, -1) > 0);
    for (int i = 0; i < waiter->count; i++) {
        if (entries[i].revents == 0)
            continue;
        CHECK_EQ(entries[i].revents, events);
        return entries[i].fd;
    }
    FAIL("poll counted a socket but marked none");
}

static int wait_in_select(struct waiter *waiter)
{
    fd_set set;
    int limit = 0;
    FD_ZERO(&set);
    for (int i = 0; i < waiter->count; i++) {
        FD_SET(waiter->sockets[i], &set);
        if (waiter->sockets[i] >= limit)
            limit = waiter->sockets[i] + 1;
    }
    CHECK(API(select)(limit, waiter->writing ? NULL : &set, waiter->writing ? &set : NULL, NULL,
                      NULL) > 0);
    for (int i = 0; i < waiter->count; i++) {
        if (FD_ISSET(waiter->sockets[i], &set))
            return waiter->sockets[i];
    }
    FAIL("select counted a socket but marked none");
}

static int wait_in_epoll(struct waiter *waiter)
{
    struct epoll_event event;
    CHECK_EQ(epoll_wait(waiter->epoll, &event, 1, -1), 1);
    CHECK_EQ(event.events, waiter->writing ? EPOLLOUT : EPOLLIN);
    if (waiter->method == EPOLL_ONESHOT)
        control(waiter, EPOLL_CTL_MOD, event.data.fd, true);
    return event.data.fd;
}

/* Returns a socket that is ready, or with BLOCKING the one whose data call will do the waiting. */
int waiter_wait(struct waiter *waiter)
{
    switch (waiter->method) {
    case BLOCKING:
        return waiter->sockets[0];
    case POLL:
        return wait_in_poll(waiter);
    case SELECT:
        return wait_in_select(waiter);
    default:
        return wait_in_epoll(waiter);
    }
}
