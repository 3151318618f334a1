/* What is in an epoll set, for how long, and who else may look at it. */
#include "epoll_set.h"

static void promote_through(int set, struct pair *pair)
{
    for (int round = 0; awaits_promotion(pair->client.fd, round); round++) {
        end_send(&pair->server, 1);
        AWAIT_EVENT(set, pair->client.fd, EPOLLIN);
        end_receive(&pair->client, 1);
        end_send(&pair->client, 1);
        end_receive(&pair->server, 1);
    }
}

static void check_added_before_connect(uint32_t mode)
{
    struct address address;
    int listener = listener_open(&address), client = test_socket(SOCK_NONBLOCK);
    int set = set_with(client, EPOLLIN | mode), connecting = set_with(client, EPOLLOUT | mode);
    EXPECT_EVENT(set, client, EPOLLHUP);
    CHECK_ERRNO(connect(client, SOCKADDR(&address), address.length), EINPROGRESS);
    struct pair pair = pair_of(client, CHECK_OK(accept(listener, NULL, NULL)));
    AWAIT_EVENT(connecting, client, EPOLLOUT);
    promote_through(set, &pair);
    CHECK_CARRIED(client, 1, 1);
    finish_fast(&pair);
}

DIRECT_CASE(level_entry_added_before_connect_follows_promotion)
{
    check_added_before_connect(0);
}

DIRECT_CASE(edge_entry_added_before_connect_follows_promotion)
{
    check_added_before_connect(EPOLLET);
}

/* As an event loop does for each message, before the connection is promoted and all through that. */
DIRECT_CASE(entry_that_is_removed_and_added_again_follows_promotion)
{
    struct pair pair = pair_connect();
    int fd = pair.client.fd, set = set_with(fd, EPOLLIN);
    for (int round = 0; awaits_promotion(fd, round); round++) {
        struct epoll_event event = {EPOLLIN, {.fd = fd}};
        CHECK_ERRNO(epoll_ctl(set, EPOLL_CTL_ADD, fd, &event), EEXIST);
        CHECK_OK(epoll_ctl(set, EPOLL_CTL_DEL, fd, NULL));
        CHECK_ERRNO(epoll_ctl(set, EPOLL_CTL_DEL, fd, NULL), ENOENT);
        CHECK_ERRNO(epoll_ctl(set, EPOLL_CTL_MOD, fd, &event), ENOENT);
        control(set, EPOLL_CTL_ADD, fd, EPOLLOUT);
        EXPECT_EVENT(set, fd, EPOLLOUT);
        CHECK_OK(epoll_ctl(set, EPOLL_CTL_DEL, fd, NULL));
        end_send(&pair.server, 1);
        if (round % 3 == 0)
            CHECK_EQ(epoll_wait(set, &event, 1, 0), 0);
        control(set, EPOLL_CTL_ADD, fd, EPOLLIN);
        AWAIT_EVENT(set, fd, EPOLLIN);
        end_receive(&pair.client, 1);
        end_send(&pair.client, 1);
        end_receive(&pair.server, 1);
    }
    CHECK_CARRIED(fd, 1, 1);
    finish_fast(&pair);
}

DIRECT_CASE(entry_that_moves_to_another_set_follows_promotion)
{
    struct pair pair = pair_connect();
    int fd = pair.client.fd, first = set_with(fd, EPOLLIN);
    CHECK_OK(epoll_ctl(first, EPOLL_CTL_DEL, fd, NULL));
    int second = set_with(fd, EPOLLIN);
    promote_through(second, &pair);
    CHECK_CARRIED(fd, 1, 1);
    end_send(&pair.server, 1);
    AWAIT_EVENT(second, fd, EPOLLIN);
    EXPECT_NO_EVENT(first);
    end_receive(&pair.client, 1);
    finish_fast(&pair);
}

DIRECT_CASE(set_made_by_epoll_create_or_syscall_works)
{
    struct pair pair = pair_with_unread();
    int fd = pair.server.fd;
    int sets[] = {CHECK_OK(epoll_create(1)), CHECK_OK(syscall(SYS_epoll_create1, 0))};
    for (size_t i = 0; i < COUNT(sets); i++) {
        CHECK_OK(syscall(SYS_epoll_ctl, sets[i], EPOLL_CTL_ADD, fd,
                         &(struct epoll_event){EPOLLIN, {.fd = fd}}));
        EXPECT_EVENT(sets[i], fd, EPOLLIN);
    }
    finish_fast(&pair);
}

DIRECT_CASE(each_set_has_its_own_edge)
{
    struct pair pair = pair_with_unread();
    int fd = pair.server.fd, first = set_with(fd, EPOLLIN | EPOLLET),
        second = set_with(fd, EPOLLIN | EPOLLET);
    for (int round = 0; round < 3; round++) {
        AWAIT_EVENT(first, fd, EPOLLIN);
        EXPECT_NO_EVENT(first);
        AWAIT_EVENT(second, fd, EPOLLIN);
        pair_drain(&pair);
        deliver(&pair.client, &pair.server, MESSAGE);
    }
    finish_fast(&pair);
}

DIRECT_CASE(duplicates_are_separate_entries)
{
    struct pair pair = pair_with_unread();
    int fd = pair.server.fd, copy = CHECK_OK(dup(fd)), set = set_with(fd, EPOLLIN);
    control(set, EPOLL_CTL_ADD, copy, EPOLLIN);
    struct epoll_event events[4];
    CHECK_EQ(epoll_wait(set, events, 4, 0), 2);
    CHECK_EQ(events[0].data.fd + events[1].data.fd, fd + copy);
    control(set, EPOLL_CTL_DEL, fd, 0);
    EXPECT_EVENT(set, copy, EPOLLIN);
    finish_fast(&pair);
}

DIRECT_CASE(duplicate_of_a_set_is_the_same_set)
{
    struct pair pair = pair_with_unread();
    int fd = pair.server.fd, set = set_with(fd, EPOLLOUT), copy = CHECK_OK(dup(set));
    control(copy, EPOLL_CTL_MOD, fd, EPOLLIN);
    EXPECT_EVENT(set, fd, EPOLLIN);
    CHECK_OK(close(set));
    EXPECT_EVENT(copy, fd, EPOLLIN);
    finish_fast(&pair);
}

DIRECT_CASE(closed_set_leaves_nothing_behind)
{
    struct pair pair = pair_with_unread();
    int set = set_with(pair.server.fd, EPOLLIN);
    CHECK_OK(close(set));
    CHECK_EQ(epoll_create1(0), set);
    EXPECT_NO_EVENT(set);
    finish_fast(&pair);
}

DIRECT_CASE(entry_lasts_until_the_last_close)
{
    struct pair pair = pair_with_unread();
    int fd = pair.server.fd, set = set_with(fd, EPOLLIN);
    pair.server.fd = CHECK_OK(dup(fd));
    CHECK_OK(close(fd));
    EXPECT_EVENT(set, fd, EPOLLIN);
    finish_fast(&pair);
    pair_leave_unread(&pair, UNREAD);
    EXPECT_EVENT(set, fd, EPOLLIN);
    CHECK_OK(close(pair.server.fd));
    EXPECT_NO_EVENT(set);
}

DIRECT_CASE(reused_number_does_not_inherit_an_entry)
{
    struct pair old = pair_with_unread(), pair = pair_with_unread();
    int fd = old.server.fd, set = set_with(fd, EPOLLIN);
    CHECK_EQ(dup2(pair.server.fd, fd), fd);
    EXPECT_NO_EVENT(set);
    control(set, EPOLL_CTL_ADD, fd, EPOLLIN);
    EXPECT_EVENT(set, fd, EPOLLIN);
    finish_fast(&pair);
}

DIRECT_CASE(small_maxevents_takes_turns)
{
    enum { PAIRS = 3, ENTRIES = 2 * PAIRS + 1, LAPS = 4 };
    struct pair pairs[PAIRS];
    int pipes[2];
    CHECK_OK(pipe(pipes));
    int set = set_with(pipes[1], EPOLLOUT);
    for (int i = 0; i < PAIRS; i++) {
        pairs[i] = pair_with_unread();
        control(set, EPOLL_CTL_ADD, pairs[i].client.fd, EPOLLIN);
        control(set, EPOLL_CTL_ADD, pairs[i].server.fd, EPOLLIN);
    }
    for (int maxevents = 1; maxevents <= 2; maxevents++) {
        fd_set seen = {0};
        for (int call = 0, distinct = 0; distinct < ENTRIES; call++) {
            CHECK_LT(call, LAPS * ENTRIES);
            struct epoll_event events[2];
            CHECK_EQ(epoll_wait(set, events, maxevents, 0), maxevents);
            for (int i = 0; i < maxevents; i++) {
                distinct += !FD_ISSET(events[i].data.fd, &seen);
                FD_SET(events[i].data.fd, &seen);
            }
        }
    }
    for (int i = 0; i < PAIRS; i++)
        finish_fast(&pairs[i]);
}

DIRECT_CASE(small_maxevents_loses_no_edge)
{
    struct pair pair = pair_with_unread();
    int set = set_with(pair.client.fd, EPOLLIN | EPOLLET);
    control(set, EPOLL_CTL_ADD, pair.server.fd, EPOLLIN | EPOLLONESHOT);
    struct epoll_event first, second;
    CHECK_EQ(epoll_wait(set, &first, 1, 0), 1);
    CHECK_EQ(epoll_wait(set, &second, 1, 0), 1);
    CHECK_NE(first.data.fd, second.data.fd);
    EXPECT_NO_EVENT(set);
    finish_fast(&pair);
}

struct change {
    int set, operation, fd;
    struct end *sender; /* sends a message after the change, if set */
};

static void apply_change(void *argument)
{
    struct change *change = argument;
    control(change->set, change->operation, change->fd, EPOLLIN);
    if (change->sender)
        send_message(change->sender);
}

static void await_change(struct change change)
{
    pthread_t other = once_asleep(apply_change, &change);
    AWAIT_EVENT(change.set, change.fd, EPOLLIN);
    join(other);
}

/* A lane can ring for only one set, so the first must no longer count. */
LANE_CASE(sleeper_is_woken_by_the_lane_after_a_move_to_another_set)
{
    struct pair pair = pair_connect();
    int fd = pair.client.fd, first = set_with(fd, EPOLLIN);
    EXPECT_NO_EVENT(first);
    CHECK_OK(epoll_ctl(first, EPOLL_CTL_DEL, fd, NULL));
    int second = set_with(fd, EPOLLIN);
    promote_through(second, &pair);
    uint64_t before = path_fast_received(fd);
    for (int round = 0; round < 100; round++) {
        pthread_t sender = once_asleep(send_message, &pair.server);
        AWAIT_EVENT(second, fd, EPOLLIN);
        join(sender);
        end_receive(&pair.client, MESSAGE);
        end_send(&pair.client, 1);
        end_receive(&pair.server, 1);
    }
    CHECK_CARRIED(fd, 1, before + 25 * MESSAGE);
    finish_fast(&pair);
}

/* None of these calls is a cancellation point, although the library opens and closes descriptors in them. */
static void *nest_while_cancelled(void *pair)
{
    CHECK_EQ(pthread_cancel(pthread_self()), 0);
    set_with(set_with(((struct pair *)pair)->server.fd, EPOLLIN), EPOLLIN);
    CHECK_OK(shutdown(((struct pair *)pair)->client.fd, SHUT_WR));
    return NULL;
}

REGRESSION(pending_cancellation_does_not_act_inside_epoll_ctl)
{
    struct pair pair = pair_with_unread();
    pthread_t thread;
    void *result;
    CHECK_EQ(pthread_create(&thread, NULL, nest_while_cancelled, &pair), 0);
    CHECK_EQ(pthread_join(thread, &result), 0);
    CHECK(result == NULL);
    end_receive(&pair.server, UNREAD);
    expect_end_of_file(pair.server.fd);
}

DIRECT_CASE(add_wakes_a_sleeper_on_an_empty_set)
{
    struct pair pair = pair_with_unread();
    await_change((struct change){CHECK_OK(epoll_create1(0)), EPOLL_CTL_ADD, pair.server.fd, NULL});
    finish_fast(&pair);
}

DIRECT_CASE(modify_wakes_a_sleeper)
{
    struct pair pair = pair_with_unread();
    await_change((struct change){set_with(pair.server.fd, 0), EPOLL_CTL_MOD, pair.server.fd, NULL});
    finish_fast(&pair);
}

DIRECT_CASE(socket_added_during_a_sleep_wakes_it_later)
{
    struct pair pair = pair_with_unread();
    end_receive(&pair.server, UNREAD);
    await_change(
        (struct change){CHECK_OK(epoll_create1(0)), EPOLL_CTL_ADD, pair.server.fd, &pair.client});
    finish_fast(&pair);
}

static void delete_then_wake_otherwise(void *argument)
{
    struct change *change = argument;
    apply_change(change);
    control(change->set, EPOLL_CTL_ADD, change->sender->fd, EPOLLOUT);
}

DIRECT_CASE(socket_deleted_during_a_sleep_is_not_reported)
{
    struct pair pair = pair_with_unread();
    end_receive(&pair.server, UNREAD);
    struct change change = {set_with(pair.server.fd, EPOLLIN), EPOLL_CTL_DEL, pair.server.fd,
                            &pair.client};
    pthread_t other = once_asleep(delete_then_wake_otherwise, &change);
    AWAIT_EVENT(change.set, pair.client.fd, EPOLLOUT);
    join(other);
    finish_fast(&pair);
}

/* `readable` looks at a set from outside. Its sockets may then receive through the kernel. */
static void check_watched_set(bool (*readable)(int set, int timeout_ms))
{
    struct pair pair = pair_with_unread();
    int fd = pair.server.fd, set = set_with(fd, EPOLLIN);
    CHECK(readable(set, 0));
    EXPECT_EVENT(set, fd, EPOLLIN);
    pair_drain(&pair);
    CHECK(!readable(set, 0));

    pthread_t writer = once_asleep(send_message, &pair.client);
    CHECK(readable(set, LONG_WAIT_MS));
    join(writer);
    for (int round = 0; round < BUSY_ROUNDS; round++) {
        CHECK(readable(set, LONG_WAIT_MS));
        EXPECT_EVENT(set, fd, EPOLLIN);
        end_receive(&pair.server, MESSAGE);
        end_send(&pair.server, MESSAGE);
        end_receive(&pair.client, MESSAGE);
        end_send(&pair.client, MESSAGE);
    }
    finish_on_any_path(&pair);
}

static bool readable_by_poll(int set, int timeout_ms)
{
    return poll_one(set, POLLIN, timeout_ms) == POLLIN;
}

static bool readable_by_select(int set, int timeout_ms)
{
    fd_set in = {0};
    FD_SET(set, &in);
    return CHECK_OK(select(set + 1, &in, NULL, NULL, &(struct timeval){timeout_ms / 1000, 0}));
}

static bool readable_by_epoll(int set, int timeout_ms)
{
    static int outer = -1;
    if (outer < 0)
        outer = set_with(set, EPOLLIN);
    return CHECK_OK(epoll_wait(outer, &(struct epoll_event){0}, 1, timeout_ms));
}

static bool readable_two_levels_up(int set, int timeout_ms)
{
    static int middle = -1;
    if (middle < 0)
        middle = set_with(set, EPOLLIN);
    return readable_by_epoll(middle, timeout_ms);
}

CASE(set_is_watched_by_poll)
{
    check_watched_set(readable_by_poll);
}

CASE(set_is_watched_by_select)
{
    check_watched_set(readable_by_select);
}

CASE(set_is_nested_in_another)
{
    check_watched_set(readable_by_epoll);
}

CASE(set_is_nested_two_levels_deep)
{
    check_watched_set(readable_two_levels_up);
}

CASE(socket_joins_a_set_that_is_already_nested)
{
    int inner = CHECK_OK(epoll_create1(0)), outer = set_with(inner, EPOLLIN);
    struct pair pair = pair_with_unread();
    control(inner, EPOLL_CTL_ADD, pair.server.fd, EPOLLIN);
    EXPECT_EVENT(outer, inner, EPOLLIN);
    EXPECT_EVENT(inner, pair.server.fd, EPOLLIN);
    pair_drain(&pair);
    EXPECT_NO_EVENT(outer);
    end_send(&pair.client, MESSAGE);
    AWAIT_EVENT(outer, inner, EPOLLIN);
    finish_on_any_path(&pair);
}
