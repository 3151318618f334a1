/* An epoll set that only one process goes on with after a fork. */
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>

#include "epoll_set.h"

static void take_turn(int channel)
{
    CHECK_EQ(write(channel, "x", 1), 1);
    CHECK_EQ(read(channel, &(char){0}, 1), 1);
}

/* An event loop gives a connection to a helper, and then frees what the registration points to. */
static void check_helper_leaves_the_set_alone(struct pair pair, bool removal_comes_first)
{
    int fd = pair.server.fd, set = set_with(fd, EPOLLIN | EPOLLOUT), turns[2];
    char turn = 0;
    CHECK_EQ(epoll_wait(set, &(struct epoll_event){0}, 1, -1), 1);
    CHECK_OK(socketpair(AF_UNIX, SOCK_STREAM, 0, turns));
    pid_t helper = IN_CHILD({
        CHECK_EQ(read(turns[1], &turn, 1), 1);
        CHECK_OK(dup2(fd, STDIN_FILENO));
        CHECK_OK(close(set));
        take_turn(turns[1]);
        end_receive(&pair.server, pair.client.out.offset - pair.server.in.offset);
    });
    for (int step = 0; step < 2; step++) {
        if (step == !removal_comes_first) {
            CHECK_OK(epoll_ctl(set, EPOLL_CTL_DEL, fd, NULL));
            CHECK_OK(close(fd));
        } else {
            /* On RDMA, this call answers the helper's return to TCP. */
            poll_one(pair.client.fd, POLLIN, 0);
            take_turn(turns[0]);
        }
    }
    EXPECT_NO_EVENT(set);
    CHECK_EQ(write(turns[0], &turn, 1), 1);
    await_success(helper);
}

CASE(helper_does_not_undo_a_removal_from_its_parents_set)
{
    check_helper_leaves_the_set_alone(pair_fast(), true);
    check_helper_leaves_the_set_alone(pair_with_unread(), true);
}

CASE(parent_removes_a_registration_after_its_helper_took_over)
{
    check_helper_leaves_the_set_alone(pair_fast(), false);
    check_helper_leaves_the_set_alone(pair_with_unread(), false);
}

CASE(parent_hears_of_the_peers_end_after_its_helper_took_over)
{
    struct pair pair = pair_with_unread();
    int fd = pair.server.fd, set = set_with(fd, EPOLLRDHUP), turns[2];
    CHECK_OK(socketpair(AF_UNIX, SOCK_STREAM, 0, turns));
    pid_t helper = IN_CHILD({
        CHECK_OK(dup2(fd, STDIN_FILENO));
        take_turn(turns[1]);
    });
    CHECK_EQ(read(turns[0], &(char){0}, 1), 1);
    CHECK_OK(shutdown(pair.client.fd, SHUT_WR));
    struct epoll_event event;
    CHECK_EQ(epoll_wait(set, &event, 1, LONG_WAIT_MS), 1);
    CHECK_EQ(event.events, EPOLLRDHUP);
    CHECK_EQ(write(turns[0], "x", 1), 1);
    await_success(helper);
}

CASE(parents_hand_over_does_not_outlast_the_childs_removal)
{
    struct pair pair = pair_with_unread();
    int fd = pair.server.fd, set = set_with(fd, EPOLLIN | EPOLLOUT), turns[2];
    CHECK_OK(socketpair(AF_UNIX, SOCK_STREAM, 0, turns));
    pid_t child = IN_CHILD({
        take_turn(turns[1]);
        CHECK_OK(epoll_ctl(set, EPOLL_CTL_DEL, fd, NULL));
        CHECK_OK(close(fd));
        EXPECT_NO_EVENT(set);
    });
    CHECK_EQ(read(turns[0], &(char){0}, 1), 1);
    CHECK_OK(dup2(fd, STDIN_FILENO));
    CHECK_EQ(write(turns[0], "x", 1), 1);
    await_success(child);
}

/* With `is_armed_again`, the child's own change must bring the entry back. */
static void check_one_shot_in_two_processes(bool is_armed_again)
{
    struct pair pair = pair_with_unread();
    int fd = pair.server.fd, set = set_with(fd, EPOLLIN | EPOLLONESHOT), turns[2];
    CHECK_OK(socketpair(AF_UNIX, SOCK_STREAM, 0, turns));
    pid_t child = IN_CHILD({
        CHECK_OK(close(pair.client.fd));
        take_turn(turns[1]);
        EXPECT_NO_EVENT(set);
        if (is_armed_again) {
            control(set, EPOLL_CTL_MOD, fd, EPOLLIN | EPOLLONESHOT);
            AWAIT_EVENT(set, fd, EPOLLIN | EPOLLERR | EPOLLHUP);
        }
    });
    CHECK_EQ(read(turns[0], &(char){0}, 1), 1);
    pair_warm_up(&pair);
    pair_leave_unread(&pair, UNREAD);
    EXPECT_EVENT(set, fd, EPOLLIN);
    CHECK_OK(close(pair.client.fd));
    CHECK(poll_one(fd, 0, LONG_WAIT_MS) & POLLHUP);
    CHECK_EQ(write(turns[0], "x", 1), 1);
    await_success(child);
    EXPECT_NO_EVENT(set);
}

LANE_CASE(one_shot_entry_that_has_fired_is_silent_in_the_other_process)
{
    check_one_shot_in_two_processes(false);
    check_one_shot_in_two_processes(true);
}

struct heritage {
    struct pair pair;
    int set;
};

/* The child takes `first` while its parent holds the socket, and `second` once that has let go. */
static void check_heir(void (*first)(struct heritage *), void (*second)(struct heritage *))
{
    struct heritage heritage = {.pair = pair_with_unread()};
    int fd = heritage.pair.server.fd, turns[2];
    heritage.set = set_with(fd, EPOLLIN | EPOLLOUT);
    CHECK_OK(socketpair(AF_UNIX, SOCK_STREAM, 0, turns));
    pid_t heir = IN_CHILD({
        if (first)
            first(&heritage);
        take_turn(turns[1]);
        second(&heritage);
    });
    CHECK_OK(close(turns[1]));
    CHECK_EQ(read(turns[0], &(char){0}, 1), 1);
    CHECK_OK(close(fd));
    CHECK_EQ(write(turns[0], "x", 1), 1);
    await_success(heir);
}

static void copy_to_stdin(struct heritage *heritage)
{
    CHECK_OK(dup2(heritage->pair.server.fd, STDIN_FILENO));
}

static void expect_one_event(struct heritage *heritage)
{
    struct epoll_event events[2];
    CHECK_EQ(epoll_wait(heritage->set, events, 2, LONG_WAIT_MS), 1);
    CHECK_EQ(events[0].events, EPOLLIN | EPOLLOUT);
}

static void expect_one_event_until_removed(struct heritage *heritage)
{
    expect_one_event(heritage);
    CHECK_OK(epoll_ctl(heritage->set, EPOLL_CTL_DEL, heritage->pair.server.fd, NULL));
    EXPECT_NO_EVENT(heritage->set);
}

CASE(heir_has_one_registration_after_an_early_hand_over)
{
    check_heir(copy_to_stdin, expect_one_event_until_removed);
}

static void move_to_stdin_and_wait(struct heritage *heritage)
{
    copy_to_stdin(heritage);
    CHECK_OK(close(heritage->pair.server.fd));
    expect_one_event(heritage);
}

CASE(heir_keeps_a_registration_whose_number_it_closes)
{
    check_heir(NULL, move_to_stdin_and_wait);
}

static void enter_sandbox_and_wait(struct heritage *heritage)
{
    struct sock_filter allow = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
    CHECK_OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    CHECK_OK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){1, &allow}));
    expect_one_event_until_removed(heritage);
}

CASE(heir_keeps_its_registrations_in_a_sandbox)
{
    check_heir(NULL, enter_sandbox_and_wait);
}

CASE(heir_has_one_registration_in_a_sandbox_after_an_early_hand_over)
{
    check_heir(copy_to_stdin, enter_sandbox_and_wait);
}

static void copy_to_stdin_with_a_backlog(struct heritage *heritage)
{
    copy_to_stdin(heritage);
    fill_until_full(&heritage->pair.server);
    end_send(&heritage->pair.client, MESSAGE);
}

static void close_and_expect_no_event(struct heritage *heritage)
{
    CHECK_OK(close(heritage->pair.server.fd));
    CHECK_OK(close(STDIN_FILENO));
    /* It may fail, because the close has reset the connection. */
    shutdown(heritage->pair.client.fd, SHUT_WR);
    EXPECT_NO_EVENT(heritage->set);
}

CASE(heirs_close_ends_the_registration_after_an_early_hand_over)
{
    check_heir(copy_to_stdin_with_a_backlog, close_and_expect_no_event);
}

CASE(idle_parents_next_fork_does_not_undo_a_removal)
{
    struct pair pair = pair_with_unread();
    int fd = pair.server.fd, set = set_with(fd, EPOLLOUT);
    await_success(IN_CHILD({
        pair_drain(&pair);
        ping_pong(&pair, 2);
        CHECK_EQ(epoll_wait(set, &(struct epoll_event){0}, 1, LONG_WAIT_MS), 1);
        CHECK_OK(epoll_ctl(set, EPOLL_CTL_DEL, fd, NULL));
    }));
    await_success(IN_CHILD());
    CHECK_EQ(system("true"), 0);
    /* Our hooks would answer from this process's record. */
    char path[64], listing[1024] = "";
    snprintf(path, sizeof path, "/proc/self/fdinfo/%d", set);
    CHECK_OK(read(CHECK_OK(open(path, O_RDONLY)), listing, sizeof listing - 1));
    snprintf(path, sizeof path, "tfd: %8d ", fd);
    CHECK(!strstr(listing, path));
}
