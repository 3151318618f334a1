/* Level, edge, one-shot and exclusive triggering. */
#include <stdatomic.h>

#include "epoll_set.h"

DIRECT_CASE(level_reports_until_drained)
{
    struct pair pair = pair_with_unread();
    int fd = pair.server.fd, set = set_with(fd, EPOLLIN);
    for (int part = 0; part < 4; part++) {
        EXPECT_EVENT(set, fd, EPOLLIN);
        EXPECT_EVENT(set, fd, EPOLLIN);
        end_receive(&pair.server, UNREAD / 4);
    }
    EXPECT_NO_EVENT(set);
    finish_fast(&pair);
}

DIRECT_CASE(modify_and_delete_take_effect_at_once)
{
    struct pair pair = pair_with_unread();
    int fd = pair.server.fd, set = set_with(fd, EPOLLIN | EPOLLOUT);
    for (int round = 0; round < 3; round++) {
        EXPECT_EVENT(set, fd, EPOLLIN | EPOLLOUT);
        control(set, EPOLL_CTL_MOD, fd, EPOLLOUT);
        EXPECT_EVENT(set, fd, EPOLLOUT);
        control(set, EPOLL_CTL_MOD, fd, 0);
        EXPECT_NO_EVENT(set);
        control(set, EPOLL_CTL_MOD, fd, EPOLLRDNORM);
        EXPECT_EVENT(set, fd, EPOLLRDNORM);
        CHECK_OK(epoll_ctl(set, EPOLL_CTL_DEL, fd, NULL));
        EXPECT_NO_EVENT(set);
        control(set, EPOLL_CTL_ADD, fd, EPOLLIN | EPOLLOUT);
    }
    finish_fast(&pair);
}

DIRECT_CASE(epoll_returns_all_64_bits_of_data)
{
    struct pair pair = pair_with_unread();
    int set = set_with(pair.server.fd, EPOLLIN);
    const uint64_t values[] = {0, UINT64_MAX, 0x8000000000000001, 0x0123456789abcdef};
    for (size_t i = 0; i < COUNT(values); i++) {
        struct epoll_event event = {EPOLLIN, {.u64 = values[i]}}, reported;
        CHECK_OK(epoll_ctl(set, EPOLL_CTL_MOD, pair.server.fd, &event));
        pair_drain(&pair);
        pthread_t writer = once_asleep(send_message, &pair.client);
        CHECK_EQ(epoll_wait(set, &reported, 1, LONG_WAIT_MS), 1);
        CHECK_EQ(reported.data.u64, values[i]);
        join(writer);
    }
    finish_fast(&pair);
}

DIRECT_CASE(edge_reports_each_arrival_once)
{
    struct pair pair = pair_with_unread();
    int fd = pair.server.fd, set = set_with(fd, EPOLLIN | EPOLLET);
    EXPECT_EVENT(set, fd, EPOLLIN);
    EXPECT_NO_EVENT(set);
    end_receive(&pair.server, 1);
    EXPECT_NO_EVENT(set);
    for (int round = 0; round < 6; round++) {
        if (round % 2)
            pair_drain(&pair);
        deliver(&pair.client, &pair.server, MESSAGE);
        AWAIT_EVENT(set, fd, EPOLLIN);
        EXPECT_NO_EVENT(set);
    }
    finish_fast(&pair);
}

DIRECT_CASE(edge_wakes_although_older_bytes_are_unread)
{
    struct pair pair = pair_with_unread();
    int fd = pair.server.fd, set = set_with(fd, EPOLLIN | EPOLLET);
    EXPECT_EVENT(set, fd, EPOLLIN);
    pthread_t writer = once_asleep(send_message, &pair.client);
    AWAIT_EVENT(set, fd, EPOLLIN);
    CHECK_GT(unread_count(fd), UNREAD);
    join(writer);
    finish_fast(&pair);
}

DIRECT_CASE(edge_is_rearmed_by_modify)
{
    struct pair pair = pair_with_unread();
    int fd = pair.server.fd, set = set_with(fd, EPOLLIN | EPOLLOUT | EPOLLET);
    EXPECT_EVENT(set, fd, EPOLLIN | EPOLLOUT);
    EXPECT_NO_EVENT(set);
    control(set, EPOLL_CTL_MOD, fd, EPOLLIN | EPOLLET);
    EXPECT_EVENT(set, fd, EPOLLIN);
    finish_fast(&pair);
}

DIRECT_CASE(edge_carries_the_whole_state)
{
    struct pair pair = pair_with_unread();
    int fd = pair.server.fd, set = set_with(fd, EPOLLIN | EPOLLOUT | EPOLLET);
    EXPECT_EVENT(set, fd, EPOLLIN | EPOLLOUT);
    pair_drain(&pair);
    deliver(&pair.client, &pair.server, MESSAGE);
    AWAIT_EVENT(set, fd, EPOLLIN | EPOLLOUT);
    finish_fast(&pair);
}

DIRECT_CASE(edge_is_dropped_once_the_bytes_are_read)
{
    struct pair pair = pair_with_unread();
    int set = set_with(pair.server.fd, EPOLLIN | EPOLLET);
    pair_drain(&pair);
    EXPECT_NO_EVENT(set);
    finish_fast(&pair);
}

static void receive_until_empty(struct end *end)
{
    char buffer[8192];
    ssize_t count;
    while ((count = recv(end->fd, buffer, sizeof buffer, MSG_DONTWAIT)) > 0)
        stream_consume(&end->in, buffer, count);
    CHECK(count == -1 && errno == EAGAIN);
}

DIRECT_CASE(edges_alone_drive_a_bulk_transfer)
{
    struct pair pair = pair_with_unread();
    set_option(pair.client.fd, SOL_SOCKET, SO_SNDBUF, 64 * 1024);
    int set = set_with(pair.server.fd, EPOLLIN | EPOLLET);
    control(set, EPOLL_CTL_ADD, pair.client.fd, EPOLLOUT | EPOLLET);
    while (pair.server.in.offset < 4 * BULK) {
        struct epoll_event event;
        CHECK_EQ(epoll_wait(set, &event, 1, LONG_WAIT_MS), 1);
        if (event.data.fd == pair.client.fd)
            fill_until_full(&pair.client);
        else
            receive_until_empty(&pair.server);
    }
    finish_fast(&pair);
}

DIRECT_CASE(edge_reports_half_close_and_hang_up)
{
    struct pair pair = pair_with_unread();
    int fd = pair.server.fd, set = set_with(fd, EPOLLIN | EPOLLRDHUP | EPOLLET);
    EXPECT_EVENT(set, fd, EPOLLIN);
    shut_down_writing(&pair.client);
    AWAIT_EVENT(set, fd, EPOLLIN | EPOLLRDHUP);
    CHECK_PATH(fd);
    shut_down_writing(&pair.server);
    AWAIT_EVENT(set, fd, EPOLLIN | EPOLLRDHUP | EPOLLHUP);
    pair_drain(&pair);
    expect_end_of_file(fd);
}

CASE(epoll_reports_a_reset_unasked)
{
    struct pair pair = pair_with_unread();
    int fd = pair.server.fd, set = set_with(fd, 0);
    CHECK_OK(close(pair.client.fd));
    AWAIT_EVENT(set, fd, EPOLLERR | EPOLLHUP);
    end_receive(&pair.server, UNREAD);
    CHECK_CARRIED_UNTIL_RECALL(fd, UNREAD);
}

DIRECT_CASE(one_shot_is_silent_until_rearmed)
{
    struct pair pair = pair_with_unread();
    int fd = pair.server.fd, set = set_with(fd, EPOLLIN | EPOLLONESHOT);
    for (int round = 0; round < 4; round++) {
        EXPECT_EVENT(set, fd, EPOLLIN);
        EXPECT_NO_EVENT(set);
        /* A burst that no ring holds, so that the kernel sees bytes too. */
        for (int i = 0; i < 300; i++)
            end_send(&pair.client, 1);
        EXPECT_NO_EVENT(set);
        CHECK_ERRNO(epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){0}), EEXIST);
        control(set, EPOLL_CTL_MOD, fd, EPOLLIN | EPOLLONESHOT | (round % 2 ? EPOLLET : 0));
    }
    finish_fast(&pair);
}

DIRECT_CASE(one_shot_that_woke_a_sleeper_is_spent)
{
    struct pair pair = pair_with_unread();
    end_receive(&pair.server, UNREAD);
    int fd = pair.server.fd, set = set_with(fd, EPOLLIN | EPOLLONESHOT);
    pthread_t writer = once_asleep(send_message, &pair.client);
    AWAIT_EVENT(set, fd, EPOLLIN);
    join(writer);
    finish_fast(&pair);
    pair_leave_unread(&pair, UNREAD);
    EXPECT_NO_EVENT(set);
    finish_fast(&pair);
}

struct worker {
    int set;
    struct end *end;
    uint32_t rearm;
    atomic_int *busy;
};

enum { WORKERS = 3, REQUESTS = 300 };

/* Answers single bytes until the end of the stream. Only a one-shot entry rules out company. */
static void *answer_requests(void *argument)
{
    struct worker *worker = argument;
    for (ssize_t count = -1; count != 0;) {
        char byte;
        CHECK_EQ(epoll_wait(worker->set, &(struct epoll_event){0}, 1, LONG_WAIT_MS), 1);
        int others = atomic_fetch_add(worker->busy, 1);
        CHECK(others == 0 || !worker->rearm);
        count = recv(worker->end->fd, &byte, 1, MSG_DONTWAIT);
        if (count > 0)
            CHECK_EQ(write(worker->end->fd, &byte, 1), 1);
        else if (count < 0)
            CHECK_EQ(errno, EAGAIN);
        atomic_fetch_sub(worker->busy, 1);
        if (worker->rearm)
            control(worker->set, EPOLL_CTL_MOD, worker->end->fd, worker->rearm);
    }
    return NULL;
}

static void check_worker_pool(uint32_t events)
{
    struct pair pair = pair_fast();
    bool one_shot = events & EPOLLONESHOT;
    atomic_int busy = 0;
    struct worker workers[WORKERS];
    pthread_t threads[WORKERS];
    for (int i = 0; i < WORKERS; i++) {
        int set = one_shot && i > 0 ? workers[0].set : set_with(pair.server.fd, events);
        workers[i] = (struct worker){set, &pair.server, one_shot ? events : 0, &busy};
        CHECK_EQ(pthread_create(&threads[i], NULL, answer_requests, &workers[i]), 0);
    }
    struct stream echo = pair.client.out;
    for (int request = 0; request < REQUESTS; request++) {
        end_send(&pair.client, 1);
        stream_read(&echo, pair.client.fd, 1);
    }
    CHECK_PATH(pair.server.fd);
    shut_down_writing(&pair.client);
    for (int i = 0; i < WORKERS; i++)
        join(threads[i]);
}

DIRECT_CASE(one_shot_hands_a_socket_to_one_thread_at_a_time)
{
    check_worker_pool(EPOLLIN | EPOLLONESHOT);
}

struct turns {
    int set, fd;
    /* The event that the entry is armed for, or 0 while a thread has the socket. */
    atomic_uint armed;
};

/* Reads a byte at one event and answers it at the next, until the end of the stream. */
static void *read_and_write_in_turns(void *argument)
{
    struct turns *turns = argument;
    for (ssize_t count = -1; count != 0;) {
        struct epoll_event event;
        CHECK_EQ(epoll_wait(turns->set, &event, 1, LONG_WAIT_MS), 1);
        CHECK_EQ(atomic_exchange(&turns->armed, 0), event.events);
        if (event.events == EPOLLOUT)
            count = CHECK_OK(write(turns->fd, "", 1));
        else
            count = recv(turns->fd, &(char){0}, 1, MSG_DONTWAIT);
        uint32_t next = event.events == EPOLLIN && count > 0 ? EPOLLOUT : EPOLLIN;
        atomic_store(&turns->armed, next);
        control(turns->set, EPOLL_CTL_MOD, turns->fd, next | EPOLLONESHOT);
    }
    return NULL;
}

DIRECT_CASE(one_shot_gives_a_pool_one_event_for_each_arming)
{
    struct pair pair = pair_fast();
    struct turns turns = {set_with(pair.server.fd, EPOLLIN | EPOLLONESHOT), pair.server.fd, EPOLLIN};
    pthread_t threads[WORKERS];
    for (int i = 0; i < WORKERS; i++)
        CHECK_EQ(pthread_create(&threads[i], NULL, read_and_write_in_turns, &turns), 0);
    for (int request = 0; request < REQUESTS; request++) {
        end_send(&pair.client, 1);
        CHECK_EQ(read(pair.client.fd, &(char){0}, 1), 1);
    }
    CHECK_PATH(pair.server.fd);
    shut_down_writing(&pair.client);
    for (int i = 0; i < WORKERS; i++)
        join(threads[i]);
}

DIRECT_CASE(exclusive_wakes_at_least_one_set)
{
    check_worker_pool(EPOLLIN | EPOLLEXCLUSIVE);
}

DIRECT_CASE(exclusive_sees_unread_bytes_and_cannot_be_modified)
{
    struct pair pair = pair_with_unread();
    int fd = pair.server.fd, set = set_with(fd, EPOLLIN | EPOLLEXCLUSIVE);
    EXPECT_EVENT(set, fd, EPOLLIN);
    CHECK_ERRNO(epoll_ctl(set, EPOLL_CTL_MOD, fd, &(struct epoll_event){.events = EPOLLIN}),
                EINVAL);
    finish_fast(&pair);
}
