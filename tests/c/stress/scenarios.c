/* Every scenario with every way of waiting that makes sense for it. */
#include "stress.h"

#define SCENARIO_CASE(scenario, suffix, method) \
    CASE(scenario##_##suffix)                   \
    {                                           \
        run_scenario(scenario, method);         \
    }

#define WITH_EVERY_WAIT(scenario)                         \
    SCENARIO_CASE(scenario, poll, POLL)                   \
    SCENARIO_CASE(scenario, select, SELECT)               \
    SCENARIO_CASE(scenario, epoll_level, EPOLL_LEVEL)     \
    SCENARIO_CASE(scenario, epoll_edge, EPOLL_EDGE)       \
    SCENARIO_CASE(scenario, epoll_oneshot, EPOLL_ONESHOT) \
    SCENARIO_CASE(scenario, epoll_ctl, EPOLL_CTL)

#define WITH_EVERY_METHOD(scenario) \
    WITH_EVERY_WAIT(scenario)       \
    SCENARIO_CASE(scenario, blocking, BLOCKING)

/* A byte arrives while its only reader is on the way from spinning to sleeping. */
static const struct scenario lone = {.sockets = 1, .readers = 1, .watched = 1};
WITH_EVERY_METHOD(lone)

/* One thread waits for POLLIN and one for POLLOUT on the same full socket. */
static const struct scenario inout = {.sockets = 1, .readers = 1, .watched = 1, .writers = 1};
WITH_EVERY_METHOD(inout)

/* The same, scheduled so that the writer takes the reader's event. It stalls without the gate. */
static const struct scenario stolen = {
    .sockets = 1, .readers = 1, .watched = 1, .writers = 1, .all_asleep = true};
WITH_EVERY_METHOD(stolen)

static const struct scenario sender = {.sockets = 1, .readers = 1, .watched = 1, .senders = 1};
WITH_EVERY_METHOD(sender)

/* Four sets in a ring, each sharing one socket with either neighbour. */
static const struct scenario overlap = {.sockets = 4, .readers = 4, .watched = 2};
WITH_EVERY_WAIT(overlap)

static const struct scenario readers = {.sockets = 1, .readers = 3, .watched = 1};
WITH_EVERY_METHOD(readers)

static const struct scenario writers = {.sockets = 1, .writers = 3};
WITH_EVERY_METHOD(writers)

static const struct scenario crowd = {.sockets = 16, .readers = 64, .watched = 1};
WITH_EVERY_METHOD(crowd)
