/* The particulars of poll and select. */
#include <stdatomic.h>

#include "fixture.h"

DIRECT_CASE(poll_fills_in_each_entry)
{
    struct pair pair = pair_with_unread();
    int pipes[2];
    CHECK_OK(pipe(pipes));
    struct pollfd fds[] = {
        {pair.server.fd, POLLIN | POLLOUT | POLLPRI, -1},
        {-1, POLLIN, -1},
        {pair.server.fd, POLLRDNORM | POLLWRNORM, -1},
        {pair.client.fd, 0, -1},
        {pipes[0], POLLIN, -1},
        {pipes[1], POLLOUT, -1},
    };
    const short expected[] = {POLLIN | POLLOUT, 0, POLLRDNORM | POLLWRNORM, 0, 0, POLLOUT};
    CHECK_EQ(poll(fds, COUNT(fds), -1), 3);
    for (size_t i = 0; i < COUNT(fds); i++)
        CHECK_EQ(fds[i].revents, expected[i]);
    CHECK_EQ(fds[0].fd, pair.server.fd);
    CHECK_EQ(fds[0].events, POLLIN | POLLOUT | POLLPRI);
    finish_fast(&pair);
}

DIRECT_CASE(poll_takes_hundreds_of_entries)
{
    struct pair pair = pair_with_unread();
    end_receive(&pair.client, UNREAD);
    struct pollfd fds[600];
    for (size_t i = 0; i < COUNT(fds); i++)
        fds[i] = (struct pollfd){i % 3 ? pair.client.fd : pair.server.fd, POLLIN, 0};
    CHECK_EQ(poll(fds, COUNT(fds), -1), COUNT(fds) / 3);
    for (size_t i = 0; i < COUNT(fds); i++)
        CHECK_EQ(fds[i].revents, i % 3 ? 0 : POLLIN);
    finish_fast(&pair);
}

static void write_a_byte(void *fd)
{
    CHECK_EQ(write(*(int *)fd, "x", 1), 1);
}

DIRECT_CASE(pipe_wakes_a_poll_on_an_idle_socket)
{
    struct pair pair = pair_with_unread();
    end_receive(&pair.server, UNREAD);
    int pipes[2];
    CHECK_OK(pipe(pipes));
    struct pollfd fds[] = {{pair.server.fd, POLLIN, 0}, {pipes[0], POLLIN, 0}};
    pthread_t writer = once_asleep(write_a_byte, &pipes[1]);
    CHECK_EQ(poll(fds, 2, -1), 1);
    CHECK_EQ(fds[1].revents, POLLIN);
    join(writer);
    finish_fast(&pair);
}

DIRECT_CASE(select_counts_bits_and_respects_its_limit)
{
    struct pair pair = pair_with_unread();
    int low = MIN(pair.client.fd, pair.server.fd), high = MAX(pair.client.fd, pair.server.fd);
    for (int limit = high; limit <= high + 1; limit++) {
        fd_set in = {0};
        FD_SET(low, &in);
        FD_SET(high, &in);
        fd_set out = in, exceptional = in;
        CHECK_EQ(select(limit, &in, &out, &exceptional, NULL), limit > high ? 4 : 2);
        CHECK(FD_ISSET(low, &in) && FD_ISSET(low, &out) && !FD_ISSET(low, &exceptional));
    }
    finish_fast(&pair);
}

DIRECT_CASE(select_updates_its_timeout_and_pselect_does_not)
{
    struct pair pair = pair_with_unread();
    int fd = pair.server.fd;
    end_receive(&pair.server, UNREAD);
    fd_set in = {0};
    FD_SET(fd, &in);
    struct timeval left = {0, SHORT_WAIT_MS * 1000};
    CHECK_EQ(select(fd + 1, &in, NULL, NULL, &left), 0);
    CHECK(left.tv_sec == 0 && left.tv_usec == 0 && !FD_ISSET(fd, &in));

    FD_SET(fd, &in);
    left.tv_sec = 100;
    pthread_t writer = once_asleep(send_message, &pair.client);
    CHECK_EQ(select(fd + 1, &in, NULL, NULL, &left), 1);
    CHECK(left.tv_sec > 50 && left.tv_sec <= 100);
    join(writer);
    end_receive(&pair.server, MESSAGE);

    struct timespec fixed = {0, 1000000};
    CHECK_EQ(pselect(fd + 1, &in, NULL, NULL, &fixed, NULL), 0);
    CHECK_EQ(fixed.tv_nsec, 1000000);
    finish_fast(&pair);
}

DIRECT_CASE(timeouts_below_a_millisecond_are_not_cut_short)
{
    struct pair pair = pair_with_unread();
    end_receive(&pair.server, UNREAD);
    struct pollfd entry = {pair.server.fd, POLLIN, 0};
    struct epoll_event event = {.events = EPOLLIN};
    int set = CHECK_OK(epoll_create1(0));
    CHECK_OK(epoll_ctl(set, EPOLL_CTL_ADD, pair.server.fd, &event));
    for (long microseconds = 1; microseconds < 1000; microseconds *= 3) {
        struct timespec timeout = {0, microseconds * 1000};
        int64_t start = now_us();
        CHECK_EQ(ppoll(&entry, 1, &timeout, NULL), 0);
        int64_t middle = now_us();
        CHECK_GE(middle - start, microseconds);
        CHECK_EQ(epoll_pwait2(set, &event, 1, &timeout, NULL), 0);
        CHECK_GE(now_us() - middle, microseconds);
    }
    finish_fast(&pair);
}

static atomic_bool waits_are_over;

static void keep_busy(void *pair)
{
    pair_drain(pair);
    while (!waits_are_over)
        ping_pong(pair, 1);
}

DIRECT_CASE(other_traffic_neither_shortens_nor_renews_a_timeout)
{
    struct pair idle = pair_with_unread(), busy = pair_with_unread();
    int fd = idle.server.fd, set = CHECK_OK(epoll_create1(0));
    struct epoll_event event = {.events = EPOLLIN};
    CHECK_OK(epoll_ctl(set, EPOLL_CTL_ADD, fd, &event));
    end_receive(&idle.server, UNREAD);
    pthread_t other = once_asleep(keep_busy, &busy);

    int64_t start = now_ms();
    CHECK_EQ(poll_one(fd, POLLIN, SHORT_WAIT_MS), 0);
    int64_t middle = now_ms();
    CHECK_GE(middle - start, SHORT_WAIT_MS);
    CHECK_EQ(epoll_wait(set, &event, 1, SHORT_WAIT_MS), 0);
    CHECK_GE(now_ms() - middle, SHORT_WAIT_MS);

    waits_are_over = true;
    join(other);
    finish_fast(&idle);
    finish_fast(&busy);
}

DIRECT_CASE(nonblocking_connection_is_promoted_under_poll)
{
    struct address address;
    int listener = listener_open(&address), client = test_socket(SOCK_NONBLOCK);
    CHECK_ERRNO(connect(client, SOCKADDR(&address), address.length), EINPROGRESS);
    CHECK_EQ(poll_one(listener, POLLIN, LONG_WAIT_MS), POLLIN);
    int server = CHECK_OK(accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
    CHECK_EQ(fcntl(server, F_GETFD), FD_CLOEXEC);
    CHECK_EQ(poll_one(client, POLLOUT, LONG_WAIT_MS), POLLOUT);
    CHECK_EQ(get_option(client, SOL_SOCKET, SO_ERROR), 0);

    struct pair pair = pair_of(client, server);
    struct end *ends[] = {&pair.client, &pair.server};
    for (int turn = 0; awaits_promotion(client, turn / 2); turn++) {
        struct end *from = ends[turn % 2], *to = ends[1 - turn % 2];
        end_send(from, 1);
        CHECK_EQ(poll_one(to->fd, POLLIN, LONG_WAIT_MS), POLLIN);
        end_receive(to, 1);
    }
    char byte;
    CHECK_ERRNO(read(client, &byte, 1), EAGAIN);
    CHECK_ERRNO(read(server, &byte, 1), EAGAIN);
    CHECK_CARRIED(client, 1, 1);
    finish_fast(&pair);
}
