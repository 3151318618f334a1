/* What every way of waiting has in common. Each is adapted to poll's interface. */
#include <sys/timerfd.h>

#include "fortified.h"

enum { MAX_WAITED = 4, KERNEL_SIGSET_BYTES = 8 };

typedef int (*waiter)(struct pollfd *fds, int count, int timeout_ms);

#define TIMESPEC (&(struct timespec){timeout_ms / 1000, timeout_ms % 1000 * 1000000})
#define TIMEVAL (&(struct timeval){timeout_ms / 1000, timeout_ms % 1000 * 1000})

struct selection {
    int limit;
    fd_set in, out;
};

static struct selection selection_of(const struct pollfd *fds, int count)
{
    struct selection selection = {0};
    for (int i = 0; i < count; i++) {
        FD_SET(fds[i].fd, fds[i].events == POLLIN ? &selection.in : &selection.out);
        selection.limit = MAX(selection.limit, fds[i].fd + 1);
    }
    return selection;
}

static int report_selection(int result, const struct selection *selection, struct pollfd *fds,
                            int count)
{
    for (int i = 0; i < count; i++)
        fds[i].revents = (FD_ISSET(fds[i].fd, &selection->in) ? POLLIN : 0) |
                         (FD_ISSET(fds[i].fd, &selection->out) ? POLLOUT : 0);
    return result;
}

static int epoll_set_of(struct pollfd *fds, int count)
{
    int set = CHECK_OK(epoll_create1(0));
    for (int i = 0; i < count; i++) {
        CHECK_OK(epoll_ctl(set, EPOLL_CTL_ADD, fds[i].fd,
                           &(struct epoll_event){fds[i].events, {.u32 = i}}));
        fds[i].revents = 0;
    }
    return set;
}

static int report_events(int result, int set, const struct epoll_event *events, struct pollfd *fds)
{
    for (int i = 0; i < result; i++)
        fds[events[i].data.u32].revents = events[i].events;
    CHECK_OK(close(set));
    return result;
}

#define BY_SELECT(call)                                    \
    ({                                                     \
        struct selection s = selection_of(fds, count);     \
        report_selection(call, &s, fds, count);            \
    })

#define BY_EPOLL(call)                           \
    ({                                           \
        struct epoll_event events[MAX_WAITED];   \
        int set = epoll_set_of(fds, count);      \
        report_events(call, set, events, fds);   \
    })

static void expect_ready(waiter wait, int fd, short events, int timeout_ms)
{
    struct pollfd entry = {.fd = fd, .events = events};
    CHECK_EQ(wait(&entry, 1, timeout_ms), 1);
    CHECK_EQ(entry.revents, events);
}

static void check_readiness(waiter wait)
{
    struct pair pair = pair_with_unread();
    expect_ready(wait, pair.server.fd, POLLIN, 0);
    expect_ready(wait, pair.server.fd, POLLOUT, 0);
    end_receive(&pair.server, UNREAD - 1);
    expect_ready(wait, pair.server.fd, POLLIN, LONG_WAIT_MS);
    end_receive(&pair.server, 1);

    struct pollfd both[] = {{pair.server.fd, POLLIN, POLLIN}, {pair.client.fd, POLLIN, 0}};
    CHECK_EQ(wait(both, 2, LONG_WAIT_MS), 1);
    CHECK_EQ(both[0].revents, 0);
    CHECK_EQ(both[1].revents, POLLIN);

    CHECK_EQ(wait(both, 1, 0), 0);
    int64_t start = now_us();
    CHECK_EQ(wait(both, 1, SHORT_WAIT_MS), 0);
    CHECK_GE(now_us() - start, SHORT_WAIT_MS * 1000);
    finish_fast(&pair);
}

static void check_wake_ups(waiter wait)
{
    struct pair pair = pair_with_unread();
    end_receive(&pair.server, UNREAD);
    pthread_t other = once_asleep(send_message, &pair.client);
    expect_ready(wait, pair.server.fd, POLLIN, LONG_WAIT_MS);
    join(other);
    end_receive(&pair.server, MESSAGE);

    count_signal(SIGUSR1, SA_RESTART);
    other = once_asleep(interrupt_main_thread, NULL);
    CHECK_ERRNO(wait(&(struct pollfd){.fd = pair.server.fd, .events = POLLIN}, 1, LONG_WAIT_MS),
                EINTR);
    join(other);

    fill_until_full(&pair.client);
    other = once_asleep(drain_pair, &pair);
    expect_ready(wait, pair.client.fd, POLLOUT, LONG_WAIT_MS);
    join(other);
    finish_fast(&pair);
}

/* The socket is readable at every wait, yet the other descriptor must be reported too. */
static void expect_noticed_beside(waiter wait, struct pair *pair, int other)
{
    struct pollfd fds[] = {{pair->server.fd, POLLIN, 0}, {other, POLLIN, 0}};
    while (!fds[1].revents) {
        int ready = wait(fds, 2, LONG_WAIT_MS);
        CHECK_EQ(fds[0].revents, POLLIN);
        CHECK_EQ(ready, 1 + (fds[1].revents != 0));
        end_receive(&pair->server, UNREAD);
        deliver(&pair->client, &pair->server, UNREAD);
    }
}

static void check_fairness(waiter wait)
{
    struct pair pair = pair_with_unread();
    set_option(pair.client.fd, IPPROTO_TCP, TCP_NODELAY, 1);

    int timer = CHECK_OK(timerfd_create(CLOCK_MONOTONIC, 0));
    CHECK_OK(timerfd_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = 5000000}, NULL));
    expect_noticed_beside(wait, &pair, timer);

    int pipes[2];
    CHECK_OK(pipe(pipes));
    CHECK_EQ(write(pipes[1], "x", 1), 1);
    expect_noticed_beside(wait, &pair, pipes[0]);

    struct address address;
    int listener = listener_open(&address);
    connect_to(&address);
    expect_noticed_beside(wait, &pair, listener);
    finish_fast(&pair);
}

#define WAITER(name, call)                                               \
    static int by_##name(struct pollfd *fds, int count, int timeout_ms)  \
    {                                                                    \
        return call;                                                     \
    }                                                                    \
    DIRECT_CASE(name##_reports_readiness_and_times_out)                  \
    {                                                                    \
        check_readiness(by_##name);                                      \
    }                                                                    \
    DIRECT_CASE(name##_wakes_for_bytes_signals_and_room)                 \
    {                                                                    \
        check_wake_ups(by_##name);                                       \
    }                                                                    \
    DIRECT_CASE(name##_starves_no_timer_pipe_or_listener)                \
    {                                                                    \
        check_fairness(by_##name);                                       \
    }

WAITER(poll, poll(fds, count, timeout_ms))
WAITER(ppoll, ppoll(fds, count, TIMESPEC, NULL))
WAITER(poll_chk, __poll_chk(fds, count, timeout_ms, count * sizeof *fds))
WAITER(ppoll_chk, __ppoll_chk(fds, count, TIMESPEC, NULL, count * sizeof *fds))
WAITER(select, BY_SELECT(select(s.limit, &s.in, &s.out, NULL, TIMEVAL)))
WAITER(pselect, BY_SELECT(pselect(s.limit, &s.in, &s.out, NULL, TIMESPEC, NULL)))
WAITER(epoll_wait, BY_EPOLL(epoll_wait(set, events, MAX_WAITED, timeout_ms)))
WAITER(epoll_pwait, BY_EPOLL(epoll_pwait(set, events, MAX_WAITED, timeout_ms, NULL)))
WAITER(epoll_pwait2, BY_EPOLL(epoll_pwait2(set, events, MAX_WAITED, TIMESPEC, NULL)))

WAITER(syscall_ppoll, syscall(SYS_ppoll, fds, count, TIMESPEC, NULL, KERNEL_SIGSET_BYTES))
WAITER(syscall_pselect6,
       BY_SELECT(syscall(SYS_pselect6, s.limit, &s.in, &s.out, NULL, TIMESPEC, NULL)))
WAITER(syscall_epoll_pwait, BY_EPOLL(syscall(SYS_epoll_pwait, set, events, MAX_WAITED, timeout_ms,
                                             NULL, KERNEL_SIGSET_BYTES)))
WAITER(syscall_epoll_pwait2, BY_EPOLL(syscall(SYS_epoll_pwait2, set, events, MAX_WAITED, TIMESPEC,
                                              NULL, KERNEL_SIGSET_BYTES)))
#ifdef SYS_poll
WAITER(syscall_poll, syscall(SYS_poll, fds, count, timeout_ms))
WAITER(syscall_select, BY_SELECT(syscall(SYS_select, s.limit, &s.in, &s.out, NULL, TIMEVAL)))
WAITER(syscall_epoll_wait, BY_EPOLL(syscall(SYS_epoll_wait, set, events, MAX_WAITED, timeout_ms)))
#endif
