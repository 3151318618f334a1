/* Shorthand for epoll sets whose entries carry their own descriptor as data. */
#pragma once

#include "fixture.h"

static inline void control(int set, int operation, int fd, uint32_t events)
{
    CHECK_OK(epoll_ctl(set, operation, fd, &(struct epoll_event){events, {.fd = fd}}));
}

static inline int set_with(int fd, uint32_t events)
{
    int set = CHECK_OK(epoll_create1(0));
    control(set, EPOLL_CTL_ADD, fd, events);
    return set;
}

/* The set reports exactly this, at once or within the timeout. */
#define EXPECT_EVENT_WITHIN(timeout_ms, set, descriptor, expected) \
    do {                                                           \
        struct epoll_event reported[4];                            \
        CHECK_EQ(epoll_wait(set, reported, 4, timeout_ms), 1);     \
        CHECK_EQ(reported[0].data.fd, descriptor);                 \
        CHECK_EQ(reported[0].events, expected);                    \
    } while (0)

#define EXPECT_EVENT(set, fd, expected) EXPECT_EVENT_WITHIN(0, set, fd, expected)
#define AWAIT_EVENT(set, fd, expected) EXPECT_EVENT_WITHIN(LONG_WAIT_MS, set, fd, expected)

/* With a timeout too, because a wait that sleeps takes another way through the library. */
#define EXPECT_NO_EVENT(set)                                           \
    do {                                                               \
        CHECK_EQ(epoll_wait(set, &(struct epoll_event){0}, 1, 0), 0);  \
        CHECK_EQ(epoll_wait(set, &(struct epoll_event){0}, 1, 2), 0);  \
    } while (0)
