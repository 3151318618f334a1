/* ioctl, fcntl and socket options. */
#include <linux/net_tstamp.h>
#include <linux/sockios.h>
#include <sched.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "epoll_set.h"
#include "remote.h"

/* The kernel counts socket timeouts in ticks, and the first tick may be nearly over. */
enum { LONGEST_TICK_MS = 10 };

DIRECT_CASE(fionread_counts_every_unread_byte)
{
    struct pair pair = pair_with_unread();
    CHECK_EQ(unread_count(pair.server.fd), UNREAD);
    end_receive(&pair.server, 1);
    CHECK_EQ(unread_count(pair.server.fd), UNREAD - 1);
    for (int i = 0; i < 500; i++)
        end_send(&pair.client, 2);
    await_unread(pair.server.fd, UNREAD - 1 + 1000);
    CHECK_EQ(unread_count(pair.server.fd), UNREAD - 1 + 1000);
    pair_drain(&pair);
    CHECK_EQ(unread_count(pair.server.fd), 0);
    finish_fast(&pair);
}

static void expect_nonblocking(struct pair *pair)
{
    char byte;
    CHECK(fcntl(pair->server.fd, F_GETFL) & O_NONBLOCK);
    end_receive(&pair->server, UNREAD);
    CHECK_ERRNO(read(pair->server.fd, &byte, 1), EAGAIN);
}

static void expect_blocking(struct pair *pair)
{
    CHECK(!(fcntl(pair->server.fd, F_GETFL) & O_NONBLOCK));
    pthread_t writer = once_asleep(send_message, &pair->client);
    end_receive(&pair->server, MESSAGE);
    join(writer);
}

DIRECT_CASE(fionbio_switches_blocking)
{
    struct pair pair = pair_with_unread();
    CHECK_OK(ioctl(pair.server.fd, FIONBIO, &(int){1}));
    expect_nonblocking(&pair);
    CHECK_OK(ioctl(pair.server.fd, FIONBIO, &(int){0}));
    expect_blocking(&pair);
    finish_fast(&pair);
}

DIRECT_CASE(fcntl64_switches_blocking)
{
    struct pair pair = pair_with_unread();
    CHECK_OK(fcntl64(pair.server.fd, F_SETFL, O_NONBLOCK));
    expect_nonblocking(&pair);
    CHECK_OK(fcntl64(pair.server.fd, F_SETFL, 0));
    expect_blocking(&pair);
    finish_fast(&pair);
}

DIRECT_CASE(duplicates_share_the_blocking_mode)
{
    struct pair pair = pair_with_unread();
    int copy = CHECK_OK(dup(pair.server.fd));
    set_nonblocking(copy, true);
    expect_nonblocking(&pair);
    set_nonblocking(copy, false);
    expect_blocking(&pair);
    finish_fast(&pair);
}

static int unacknowledged(int fd)
{
    int count = -1;
    CHECK_OK(ioctl(fd, SIOCOUTQ, &count));
    return count;
}

DIRECT_CASE(siocoutq_shows_a_backlog_and_falls_to_zero)
{
    struct pair pair = pair_with_unread();
    /* Programs wait for this before they close, so it must not depend on the peer reading. */
    while (unacknowledged(pair.client.fd) != 0)
        sched_yield();
    fill_until_full(&pair.client);
    CHECK_LE(unacknowledged(pair.client.fd), pair.client.out.offset - pair.server.in.offset);
    if (path_expected() != PATH_RDMA)
        CHECK_GT(unacknowledged(pair.client.fd), 0);
    pair_drain(&pair);
    while (unacknowledged(pair.client.fd) != 0)
        sched_yield();
    finish_fast(&pair);
}

DIRECT_CASE(receive_timeout_expires)
{
    struct pair pair = pair_with_unread();
    set_timeout(pair.server.fd, SO_RCVTIMEO, SHORT_WAIT_MS);
    end_receive(&pair.server, UNREAD);
    char byte;
    int64_t start = now_ms();
    CHECK_ERRNO(read(pair.server.fd, &byte, 1), EAGAIN);
    CHECK_GE(now_ms() - start, SHORT_WAIT_MS - LONGEST_TICK_MS);
    set_timeout(pair.server.fd, SO_RCVTIMEO, LONG_WAIT_MS);
    expect_blocking(&pair);
    finish_fast(&pair);
}

DIRECT_CASE(receive_timeout_is_inherited_from_the_listener)
{
    struct address address;
    int listener = listener_open(&address);
    set_timeout(listener, SO_RCVTIMEO, 10 * SHORT_WAIT_MS);
    int client = connect_to(&address);
    struct pair pair = pair_of(client, CHECK_OK(accept(listener, NULL, NULL)));
    pair_warm_up(&pair);
    char byte;
    CHECK_ERRNO(read(pair.server.fd, &byte, 1), EAGAIN);
    finish_fast(&pair);
}

DIRECT_CASE(send_timeout_reports_what_was_sent)
{
    struct pair pair = pair_with_unread();
    static char buffer[BULK];
    set_timeout(pair.client.fd, SO_SNDTIMEO, SHORT_WAIT_MS);
    int64_t start = 0;
    for (ssize_t sent = 0; sent >= 0; sent = write(pair.client.fd, buffer, sizeof buffer)) {
        pair.client.out.offset += sent;
        stream_fill(&pair.client.out, buffer, sizeof buffer);
        start = now_ms();
    }
    CHECK_EQ(errno, EAGAIN);
    CHECK_GE(now_ms() - start, SHORT_WAIT_MS - LONGEST_TICK_MS);
    set_timeout(pair.client.fd, SO_SNDTIMEO, 0);
    finish_fast(&pair);
}

CASE(low_water_mark_holds_back_poll)
{
    struct pair pair = pair_with_unread();
    set_option(pair.server.fd, SOL_SOCKET, SO_RCVLOWAT, UNREAD + MESSAGE);
    CHECK_EQ(get_option(pair.server.fd, SOL_SOCKET, SO_RCVLOWAT), UNREAD + MESSAGE);
    CHECK_EQ(poll_one(pair.server.fd, POLLIN, 0), 0);
    pthread_t writer = once_asleep(send_message, &pair.client);
    CHECK_EQ(poll_one(pair.server.fd, POLLIN, LONG_WAIT_MS), POLLIN);
    join(writer);
    set_option(pair.server.fd, SOL_SOCKET, SO_RCVLOWAT, 1);
    finish_on_any_path(&pair);
}

CASE(low_water_mark_holds_back_a_receive)
{
    struct pair pair = pair_with_unread();
    char buffer[2 * UNREAD];
    /* Linux wakes the reader only once the bytes still queued reach the mark by themselves. */
    end_receive(&pair.server, UNREAD - 10);
    set_option(pair.server.fd, SOL_SOCKET, SO_RCVLOWAT, MESSAGE);
    pthread_t writer = once_asleep(send_message, &pair.client);
    CHECK_EQ(read(pair.server.fd, buffer, sizeof buffer), 10 + MESSAGE);
    stream_consume(&pair.server.in, buffer, 10 + MESSAGE);
    join(writer);
    set_option(pair.server.fd, SOL_SOCKET, SO_RCVLOWAT, 1);
    finish_on_any_path(&pair);
}

DIRECT_CASE(cork_keeps_the_order)
{
    struct pair pair = pair_with_unread();
    for (int round = 0; round < 20; round++) {
        set_option(pair.client.fd, IPPROTO_TCP, TCP_CORK, 1);
        CHECK_EQ(get_option(pair.client.fd, IPPROTO_TCP, TCP_CORK), 1);
        end_send(&pair.client, MESSAGE);
        end_send(&pair.client, MESSAGE);
        set_option(pair.client.fd, IPPROTO_TCP, TCP_CORK, 0);
        end_send(&pair.client, MESSAGE);
        end_receive(&pair.server, 3 * MESSAGE);
    }
    finish_fast(&pair);
}

DIRECT_CASE(corked_bytes_arrive_without_uncorking)
{
    struct pair pair = pair_with_unread();
    set_option(pair.client.fd, IPPROTO_TCP, TCP_CORK, 1);
    end_send(&pair.client, MESSAGE);
    pair_drain(&pair);
    set_option(pair.client.fd, IPPROTO_TCP, TCP_CORK, 0);
    finish_fast(&pair);
}

DIRECT_CASE(nodelay_reads_back_as_the_program_set_it)
{
    struct pair pair = pair_with_unread();
    CHECK_EQ(get_option(pair.client.fd, IPPROTO_TCP, TCP_NODELAY), 0);
    for (int value = 1; value >= 0; value--) {
        set_option(pair.client.fd, IPPROTO_TCP, TCP_NODELAY, value);
        CHECK_EQ(get_option(pair.client.fd, IPPROTO_TCP, TCP_NODELAY), value);
    }
    finish_fast(&pair);
}

DIRECT_CASE(common_options_read_back)
{
    struct pair pair = pair_with_unread();
    int fd = pair.server.fd;
    CHECK_EQ(get_option(fd, SOL_SOCKET, SO_TYPE), SOCK_STREAM);
    CHECK_EQ(get_option(fd, SOL_SOCKET, SO_DOMAIN), test_address().storage.ss_family);
    CHECK_EQ(get_option(fd, SOL_SOCKET, SO_PROTOCOL), IPPROTO_TCP);
    CHECK_EQ(get_option(fd, SOL_SOCKET, SO_ERROR), 0);
    CHECK_EQ(get_option(fd, SOL_SOCKET, SO_ACCEPTCONN), 0);
    CHECK_EQ(get_option(fd, SOL_SOCKET, SO_KEEPALIVE), 0);
    set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
    CHECK_EQ(get_option(fd, SOL_SOCKET, SO_KEEPALIVE), 1);
    /* A direct rsocket's buffers are fixed once it is connected, as in rdma-core. */
    int before = get_option(fd, SOL_SOCKET, SO_SNDBUF);
    set_option(fd, SOL_SOCKET, SO_SNDBUF, 32 * 1024);
    CHECK_EQ(get_option(fd, SOL_SOCKET, SO_SNDBUF),
             path_is_direct() ? before : 64 * 1024);
    struct stat status;
    CHECK_OK(fstat(fd, &status));
    CHECK(S_ISSOCK(status.st_mode));
    finish_fast(&pair);
}

static void expect_facing(int near, int far)
{
    struct address own = {.length = sizeof own.storage}, seen = {.length = sizeof seen.storage};
    CHECK_OK(getsockname(near, SOCKADDR(&own), &own.length));
    CHECK_OK(getpeername(far, SOCKADDR(&seen), &seen.length));
    CHECK_EQ(own.length, test_address().length);
    CHECK_EQ(seen.length, own.length);
    CHECK_EQ(memcmp(&own.storage, &seen.storage, own.length), 0);
}

DIRECT_CASE(both_ends_agree_on_the_addresses)
{
    struct pair pair = pair_with_unread();
    expect_facing(pair.client.fd, pair.server.fd);
    expect_facing(pair.server.fd, pair.client.fd);
    finish_fast(&pair);
}

CASE(transmit_timestamps_are_delivered)
{
    struct pair pair = pair_with_unread();
    set_option(pair.client.fd, SOL_SOCKET, SO_TIMESTAMPING,
               SOF_TIMESTAMPING_TX_SCHED | SOF_TIMESTAMPING_SOFTWARE | SOF_TIMESTAMPING_OPT_TSONLY);
    end_send(&pair.client, MESSAGE);
    CHECK_EQ(poll_one(pair.client.fd, 0, LONG_WAIT_MS), POLLERR);
    finish_on_any_path(&pair);
}

CASE(unknown_upper_layer_protocol_is_refused)
{
    struct pair pair = pair_with_unread();
    CHECK_ERRNO(setsockopt(pair.client.fd, IPPROTO_TCP, TCP_ULP, "none", 4), ENOENT);
    finish_on_any_path(&pair);
    if (path_expected() != PATH_RDMA)
        pair_warm_up(&pair);
}

static void check_switched_off_again(int level, int name, int on, int off)
{
    struct pair pair = pair_with_unread();
    set_option(pair.server.fd, level, name, on);
    CHECK_EQ(unread_count(pair.server.fd), UNREAD);
    uint64_t fast = path_fast_sent(pair.server.fd) + path_fast_received(pair.server.fd);
    pair_drain(&pair);
    ping_pong(&pair, BUSY_ROUNDS);
    CHECK_EQ(path_fast_sent(pair.server.fd) + path_fast_received(pair.server.fd), fast);
    set_option(pair.server.fd, level, name, off);
    finish_fast_again(&pair);
}

LANE_CASE(timestamps_switched_off_again)
{
    check_switched_off_again(SOL_SOCKET, SO_TIMESTAMPNS, 1, 0);
    check_switched_off_again(SOL_SOCKET, SO_TIMESTAMPING, SOF_TIMESTAMPING_RX_SOFTWARE, 0);
}

LANE_CASE(zero_copy_switched_off_again)
{
    check_switched_off_again(SOL_SOCKET, SO_ZEROCOPY, 1, 0);
}

LANE_CASE(option_whose_call_fails)
{
    struct pair pair = pair_with_unread();
    CHECK_ERRNO(setsockopt(pair.server.fd, SOL_SOCKET, SO_ZEROCOPY, &(int){2}, sizeof(int)), EINVAL);
    CHECK_ERRNO(setsockopt(pair.server.fd, SOL_SOCKET, SO_TIMESTAMPING, &(int){-1}, sizeof(int)),
                EINVAL);
    finish_fast_again(&pair);
}

static struct pair pair_from_listener_with(int level, int name, int value)
{
    struct address address;
    int listener = listener_open(&address);
    set_option(listener, level, name, value);
    int client = connect_to(&address);
    return pair_of(client, CHECK_OK(accept(listener, NULL, NULL)));
}

LANE_CASE(option_inherited_from_the_listener_and_switched_off)
{
    struct pair pair = pair_from_listener_with(SOL_SOCKET, SO_TIMESTAMP, 1);
    ping_pong(&pair, BUSY_ROUNDS);
    CHECK_EQ(path_fast_received(pair.server.fd), 0);
    set_option(pair.server.fd, SOL_SOCKET, SO_TIMESTAMP, 0);
    finish_fast_again(&pair);
}

/* Reads `length` bytes with so much room for control data, and returns what TCP_INQ reports, or -1. */
static int receive_with_hint(struct end *end, size_t length, size_t room)
{
    char buffer[UNREAD];
    _Alignas(struct cmsghdr) char control[64];
    struct msghdr message = {
        .msg_iov = &(struct iovec){buffer, length}, .msg_iovlen = 1,
        .msg_control = control, .msg_controllen = room,
    };
    CHECK_EQ(recvmsg(end->fd, &message, 0), length);
    stream_consume(&end->in, buffer, length);
    bool is_on = get_option(end->fd, IPPROTO_TCP, TCP_INQ), fits = room >= CMSG_LEN(sizeof(int));
    CHECK_EQ(message.msg_flags, is_on && !fits ? MSG_CTRUNC : 0);
    CHECK_EQ(message.msg_controllen,
             is_on && room >= sizeof(struct cmsghdr) ? MIN(room, CMSG_SPACE(sizeof(int))) : 0);
    if (!is_on || !fits)
        return -1;
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    CHECK(header->cmsg_level == SOL_TCP && header->cmsg_type == TCP_CM_INQ);
    CHECK_EQ(header->cmsg_len, CMSG_LEN(sizeof(int)));
    return *(int *)CMSG_DATA(header);
}

CASE(inq_counts_the_unread_bytes)
{
    struct pair pair = pair_with_unread();
    set_option(pair.server.fd, IPPROTO_TCP, TCP_INQ, 1);
    CHECK_EQ(receive_with_hint(&pair.server, 100, 64), UNREAD - 100);
    for (size_t room = 0; room < 25; room++)
        receive_with_hint(&pair.server, 4, room);
    CHECK_EQ(receive_with_hint(&pair.server, UNREAD - 200, 64), 0);
    CHECK_EQ(receive_with_hint(&pair.client, 1, 64), -1);
    set_option(pair.server.fd, IPPROTO_TCP, TCP_INQ, 0);
    deliver(&pair.client, &pair.server, MESSAGE);
    CHECK_EQ(receive_with_hint(&pair.server, 1, 64), -1);
    finish_fast(&pair);
}

CASE(inq_is_inherited_and_counts_the_end_of_the_stream)
{
    struct pair pair = pair_from_listener_with(IPPROTO_TCP, TCP_INQ, 1);
    pair_warm_up(&pair);
    leave_unread(&pair.client, &pair.server, UNREAD);
    CHECK_EQ(receive_with_hint(&pair.server, 1, 64), UNREAD - 1);
    shut_down_writing(&pair.client);
    CHECK_EQ(poll_one(pair.server.fd, POLLRDHUP, LONG_WAIT_MS), POLLRDHUP);
    CHECK_EQ(receive_with_hint(&pair.server, UNREAD - 1, 64), 1);
    expect_end_of_file(pair.server.fd);
}

LANE_CASE(low_water_mark_is_served_on_the_lane)
{
    struct pair pair = pair_from_listener_with(SOL_SOCKET, SO_RCVLOWAT, 2);
    pair_warm_up(&pair);
    int fd = pair.server.fd;
    set_option(fd, SOL_SOCKET, SO_RCVLOWAT, 2 * MESSAGE);
    int set = set_with(fd, EPOLLIN);
    for (int round = 0; round < 200; round++) {
        deliver(&pair.client, &pair.server, MESSAGE);
        CHECK_EQ(poll_one(fd, POLLIN, 0), 0);
        CHECK_EQ(epoll_wait(set, &(struct epoll_event){0}, 1, round % 50 == 0), 0);
        deliver(&pair.client, &pair.server, MESSAGE);
        EXPECT_EVENT(set, fd, EPOLLIN);
        end_receive(&pair.server, MESSAGE);
        CHECK_EQ(poll_one(fd, POLLIN, 0), 0);
        /* A read that asks for less than the mark does not wait for it. */
        end_receive(&pair.server, MESSAGE);
    }
    CHECK_CARRIED(fd, 0, 100 * 2 * MESSAGE);
    set_option(fd, SOL_SOCKET, SO_RCVLOWAT, 1);
    finish_fast(&pair);
}

static void send_two_messages_apart(void *end)
{
    send_message(end);
    usleep(SHORT_WAIT_MS * 1000);
    send_message(end);
}

CASE(low_water_mark_is_reached_in_pieces)
{
    struct pair pair = pair_fast();
    char buffer[UNREAD];
    set_option(pair.server.fd, SOL_SOCKET, SO_RCVLOWAT, 2 * MESSAGE);
    pthread_t writer = once_asleep(send_two_messages_apart, &pair.client);
    CHECK_EQ(poll_one(pair.server.fd, POLLIN, LONG_WAIT_MS), POLLIN);
    CHECK_EQ(unread_count(pair.server.fd), 2 * MESSAGE);
    join(writer);
    pair_drain(&pair);
    writer = once_asleep(send_two_messages_apart, &pair.client);
    CHECK_EQ(read(pair.server.fd, buffer, sizeof buffer), 2 * MESSAGE);
    stream_consume(&pair.server.in, buffer, 2 * MESSAGE);
    join(writer);
}

static void stop_and_then_send(struct end *end)
{
    raise(SIGSTOP);
    end_send(end, 2 * UNREAD);
    end_receive(end, UNREAD);
}

static void continue_after_the_recall_is_overdue(void *remote)
{
    usleep(300 * 1000);
    CHECK_OK(kill(((struct remote *)remote)->process, SIGCONT));
}

LANE_CASE(low_water_mark_holds_beside_a_stopped_peer)
{
    for (int flags = 0; flags <= MSG_PEEK; flags += MSG_PEEK) {
        struct remote remote = remote_start(stop_and_then_send);
        char buffer[3 * UNREAD];
        CHECK_OK(waitid(P_PID, remote.process, &(siginfo_t){0}, WSTOPPED));
        set_option(remote.end.fd, SOL_SOCKET, SO_RCVLOWAT, 2 * UNREAD);
        pthread_t other = once_asleep(continue_after_the_recall_is_overdue, &remote);
        CHECK_EQ(recv(remote.end.fd, buffer, sizeof buffer, flags), sizeof buffer);
        stream_compare(&remote.end.in, buffer, sizeof buffer);
        join(other);
        await_success(remote.process);
    }
}

LANE_CASE(low_water_mark_counts_bytes_that_were_written_past_libc)
{
    struct pair pair = pair_with_unread();
    char buffer[2 * UNREAD];
    unseen_stream_write(&pair.client.out, pair.client.fd, MESSAGE);
    set_option(pair.server.fd, SOL_SOCKET, SO_RCVLOWAT, UNREAD + MESSAGE);
    CHECK_EQ(read(pair.server.fd, buffer, sizeof buffer), UNREAD + MESSAGE);
    stream_consume(&pair.server.in, buffer, UNREAD + MESSAGE);
}

CASE(low_water_mark_gives_way_to_a_timeout_and_to_the_end)
{
    struct pair pair = pair_with_unread();
    char buffer[2 * UNREAD];
    set_option(pair.server.fd, SOL_SOCKET, SO_RCVLOWAT, sizeof buffer);
    CHECK_EQ(recv(pair.server.fd, buffer, sizeof buffer, MSG_PEEK | MSG_DONTWAIT), UNREAD);
    set_timeout(pair.server.fd, SO_RCVTIMEO, SHORT_WAIT_MS);
    CHECK_EQ(read(pair.server.fd, buffer, sizeof buffer), UNREAD);
    stream_consume(&pair.server.in, buffer, UNREAD);
    set_timeout(pair.server.fd, SO_RCVTIMEO, 0);
    end_send(&pair.client, MESSAGE);
    shut_down_writing(&pair.client);
    CHECK_EQ(poll_one(pair.server.fd, POLLIN, LONG_WAIT_MS), POLLIN);
    CHECK_EQ(read(pair.server.fd, buffer, sizeof buffer), MESSAGE);
    stream_consume(&pair.server.in, buffer, MESSAGE);
}

static void lower_the_mark(void *end)
{
    set_option(((struct end *)end)->fd, SOL_SOCKET, SO_RCVLOWAT, UNREAD);
}

CASE(lowering_the_low_water_mark_wakes_a_waiter)
{
    struct pair pair = pair_with_unread();
    set_option(pair.server.fd, SOL_SOCKET, SO_RCVLOWAT, UNREAD + 1);
    int set = set_with(pair.server.fd, EPOLLIN | EPOLLET);
    EXPECT_NO_EVENT(set);
    pthread_t other = once_asleep(lower_the_mark, &pair.server);
    AWAIT_EVENT(set, pair.server.fd, EPOLLIN);
    join(other);
    set_option(pair.server.fd, SOL_SOCKET, SO_RCVLOWAT, 1);
    finish_on_any_path(&pair);
}
