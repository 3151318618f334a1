/* The steps that wait. */
#include <poll.h>
#include <sys/epoll.h>
#include <time.h>

#include "world.h"

/* A wait that nothing will end still sleeps for a moment, to take the library's sleeping path. */
static const struct timespec *timeout_of(const struct step *step, bool sure_to_return)
{
    static const struct timespec none = {0}, moment = {.tv_nsec = 20000};
    return !step->wait ? &none : sure_to_return ? NULL : &moment;
}

void do_poll(const struct step *step)
{
    const struct timespec *timeout =
        timeout_of(step, model_receive_returns(&world->model, step->end));
    struct pollfd entry = {world_fd(step), POLLIN | POLLRDHUP, -1};
    int ready = step->wait ? ppoll(&entry, 1, timeout, NULL) : poll(&entry, 1, 0);
    CHECK_EQ(ready, entry.revents != 0);
    CHECK(ready || timeout);
    model_saw_poll(&world->model, step->end, entry.events, entry.revents);
}

void do_poll_out(const struct step *step)
{
    bool has_room = model_send_returns(&world->model, step->end, 1) && !world->model.may_be_reset;
    struct pollfd entry = {world_fd(step), POLLOUT, -1};
    int ready = poll(&entry, 1, has_room && step->wait ? -1 : 0);
    CHECK_EQ(ready, entry.revents != 0);
    CHECK_EQ(entry.revents & ~(POLLOUT | POLLHUP | POLLERR), 0);
    if (model_has_room_now(&world->model, step->end, 1) || (has_room && step->wait))
        CHECK(entry.revents & POLLOUT);
}

/* On both ends at once. */
void do_select(const struct step *step)
{
    struct model *model = &world->model;
    fd_set readable = {0};
    int fds[2] = {-1, -1};
    bool sure_to_return = false;
    for (unsigned end = 0; end < 2; end++) {
        if (model->sides[end].closed)
            continue;
        fds[end] = world_fd(&(struct step){.end = end, .slot = step->slot});
        FD_SET(fds[end], &readable);
        sure_to_return |= model_receive_returns(model, end);
    }
    const struct timespec *timeout = timeout_of(step, sure_to_return);
    int limit = 1 + (fds[0] > fds[1] ? fds[0] : fds[1]);
    int ready = step->wait ? pselect(limit, &readable, NULL, NULL, timeout, NULL)
                           : select(limit, &readable, NULL, NULL, &(struct timeval){0});
    CHECK(ready > 0 || timeout);
    for (unsigned end = 0; end < 2; end++) {
        if (fds[end] < 0)
            continue;
        bool is_set = FD_ISSET(fds[end], &readable);
        model_saw_poll(model, end, POLLIN, is_set ? POLLIN : 0);
        ready -= is_set;
    }
    CHECK_EQ(ready, 0);
}

/* Two processes that both go on with one epoll set must not change it: a listed limit. */
static bool set_is_borrowed(void)
{
    return world->in_short_lived_child;
}

static void watch(const struct step *step, enum trigger trigger, uint32_t mode)
{
    if (set_is_borrowed())
        return;
    const struct holder *holder = &world->holders[step->end];
    bool watched = world->model.sides[step->end].watch.trigger != UNWATCHED;
    struct epoll_event event = {EPOLLIN | EPOLLRDHUP | mode, {.u64 = ~world->key}};
    int operation = trigger == UNWATCHED ? EPOLL_CTL_DEL : watched ? EPOLL_CTL_MOD : EPOLL_CTL_ADD;
    if (watched || trigger != UNWATCHED)
        CHECK_OK(epoll_ctl(holder->epoll, operation, holder->fds[0], &event));
    else
        CHECK_ERRNO(epoll_ctl(holder->epoll, operation, holder->fds[0], &event), ENOENT);
    model_watch(&world->model, step->end, trigger);
}

void do_epoll_level(const struct step *step)
{
    watch(step, LEVEL, 0);
}

void do_epoll_edge(const struct step *step)
{
    watch(step, EDGE, EPOLLET);
}

void do_epoll_oneshot(const struct step *step)
{
    watch(step, ONE_SHOT, EPOLLONESHOT);
}

void do_epoll_delete(const struct step *step)
{
    watch(step, UNWATCHED, 0);
}

void do_epoll_wait(const struct step *step)
{
    /* Reporting a one-shot registration changes it. */
    if (set_is_borrowed() && world->model.sides[step->end].watch.trigger == ONE_SHOT)
        return;
    const struct timespec *timeout =
        timeout_of(step, model_epoll_returns(&world->model, step->end));
    int set = world->holders[step->end].epoll;
    struct epoll_event events[2];
    int ready = CHECK_OK(step->wait && timeout ? epoll_pwait2(set, events, 2, timeout, NULL)
                                               : epoll_wait(set, events, 2, timeout ? 0 : -1));
    CHECK_LE(ready, 1);
    CHECK(ready || timeout);
    if (ready) {
        CHECK_EQ(events[0].data.u64, ~world->key);
        CHECK_NE(events[0].events, 0);
    }
    model_saw_epoll(&world->model, step->end, ready ? events[0].events : 0);
}

/* Long enough for the next call to ask the kernel whether the peer has died. */
void do_idle(const struct step *step)
{
    (void)step;
    CHECK_OK(nanosleep(&(struct timespec){.tv_nsec = 1200000}, NULL));
}
