/* Half-close, close, reset and the death of a sender. Where the peer is gone no path is in force
 * any more, so these assert what the fast path has carried. */
#include "remote.h"

static void expect_unread_then_end(struct end *end, size_t length)
{
    end_receive(end, length);
    expect_end_of_file(end->fd);
    expect_end_of_file(end->fd);
    CHECK_CARRIED_UNTIL_RECALL(end->fd, UNREAD);
}

DIRECT_CASE(half_close_leaves_the_other_direction_open)
{
    struct pair pair = pair_with_unread();
    shut_down_writing(&pair.client);
    expect_unread_then_end(&pair.server, UNREAD);
    pthread_t reader = once_asleep(receive_bulk, &pair.client);
    end_send(&pair.server, BULK);
    join(reader);
    CHECK_PATH(pair.client.fd);
    CHECK_PATH(pair.server.fd);
    shut_down_writing(&pair.server);
    expect_unread_then_end(&pair.client, UNREAD);
}

DIRECT_CASE(half_close_comes_after_a_backlog)
{
    struct pair pair = pair_with_unread();
    fill_until_full(&pair.client);
    shut_down_writing(&pair.client);
    expect_unread_then_end(&pair.server, pair.client.out.offset - pair.server.in.offset);
    CHECK_PATH(pair.server.fd);
}

DIRECT_CASE(half_close_acts_on_every_duplicate)
{
    struct pair pair = pair_with_unread();
    CHECK_OK(shutdown(CHECK_OK(dup(pair.client.fd)), SHUT_WR));
    CHECK_ERRNO(send(pair.client.fd, "x", 1, MSG_NOSIGNAL), EPIPE);
    expect_unread_then_end(&pair.server, UNREAD);
    CHECK_PATH(pair.server.fd);
}

DIRECT_CASE(shutdown_of_reading_keeps_unread_bytes)
{
    struct pair pair = pair_with_unread();
    CHECK_OK(shutdown(pair.server.fd, SHUT_RD));
    expect_unread_then_end(&pair.server, UNREAD);
    CHECK_EQ(poll_one(pair.server.fd, POLLIN | POLLRDHUP, 0), POLLIN | POLLRDHUP);
    end_send(&pair.server, MESSAGE);
    end_receive(&pair.client, UNREAD + MESSAGE);
    CHECK_PATH(pair.server.fd);
}

DIRECT_CASE(shutdown_of_both_directions_hangs_up)
{
    struct pair pair = pair_with_unread();
    CHECK_OK(shutdown(pair.server.fd, SHUT_RDWR));
    CHECK_EQ(poll_one(pair.server.fd, POLLIN | POLLOUT, 0), POLLIN | POLLOUT | POLLHUP);
    expect_unread_then_end(&pair.server, UNREAD);
    expect_unread_then_end(&pair.client, UNREAD);
}

DIRECT_CASE(pollrdhup_comes_before_the_bytes_are_read)
{
    struct pair pair = pair_with_unread();
    CHECK_EQ(poll_one(pair.server.fd, POLLRDHUP, 0), 0);
    pthread_t closer = once_asleep(shut_down_writing, &pair.client);
    CHECK_EQ(poll_one(pair.server.fd, POLLRDHUP, LONG_WAIT_MS), POLLRDHUP);
    join(closer);
    CHECK_EQ(poll_one(pair.server.fd, POLLIN | POLLRDHUP, 0), POLLIN | POLLRDHUP);
    CHECK_EQ(unread_count(pair.server.fd), UNREAD);
    expect_unread_then_end(&pair.server, UNREAD);
    CHECK_PATH(pair.server.fd);
}

DIRECT_CASE(send_after_half_close_raises_sigpipe)
{
    struct pair pair = pair_with_unread();
    count_signal(SIGPIPE, 0);
    shut_down_writing(&pair.client);
    CHECK_ERRNO(send(pair.client.fd, "x", 1, MSG_NOSIGNAL), EPIPE);
    CHECK_EQ(signals_seen, 0);
    CHECK_ERRNO(write(pair.client.fd, "x", 1), EPIPE);
    CHECK_EQ(signals_seen, 1);
    CHECK_ERRNO(sendmsg(pair.client.fd, &(struct msghdr){0}, 0), EPIPE);
    CHECK_EQ(signals_seen, 2);
    expect_unread_then_end(&pair.server, UNREAD);
    CHECK_PATH(pair.client.fd);
}

static void write_after_half_close(struct end *end)
{
    shut_down_writing(end);
    end_send(end, 1);
}

DIRECT_CASE(sigpipe_kills_by_default)
{
    await_killed(remote_start(write_after_half_close).process, SIGPIPE);
}

DIRECT_CASE(close_delivers_the_bytes_then_the_end)
{
    struct pair pair = pair_with_unread();
    end_receive(&pair.client, UNREAD);
    end_send(&pair.client, MESSAGE);
    CHECK_OK(close(pair.client.fd));
    expect_unread_then_end(&pair.server, UNREAD + MESSAGE);
}

CASE(close_does_not_wait_for_a_backlog)
{
    struct pair pair = pair_with_unread();
    end_receive(&pair.client, UNREAD);
    fill_until_full(&pair.client);
    CHECK_OK(close(pair.client.fd));
    expect_unread_then_end(&pair.server, pair.client.out.offset - pair.server.in.offset);
}

CASE(send_to_a_closed_peer_provokes_a_reset)
{
    struct pair pair = pair_with_unread();
    count_signal(SIGPIPE, 0);
    end_receive(&pair.client, UNREAD);
    CHECK_OK(close(pair.client.fd));
    expect_unread_then_end(&pair.server, UNREAD);
    CHECK_EQ(write(pair.server.fd, "x", 1), 1);
    CHECK_EQ(poll_one(pair.server.fd, 0, LONG_WAIT_MS), POLLERR | POLLHUP);
    CHECK_ERRNO(write(pair.server.fd, "x", 1), EPIPE);
    CHECK_EQ(signals_seen, 1);
}

static void send_until_refused(int fd)
{
    while (send(fd, "x", 1, MSG_NOSIGNAL) == 1) {
    }
    CHECK(errno == EPIPE || errno == ECONNRESET);
    CHECK_ERRNO(send(fd, "x", 1, MSG_NOSIGNAL), EPIPE);
}

DIRECT_CASE(sender_learns_that_the_peer_has_closed)
{
    struct pair pair = pair_with_unread();
    CHECK_OK(close(pair.client.fd));
    send_until_refused(pair.server.fd);
    CHECK_CARRIED(pair.server.fd, UNREAD, 0);
}

/* Linux hands out the bytes that came before a reset, then the error once, then the end. */
static void expect_reset(struct end *end)
{
    char byte;
    CHECK_EQ(poll_one(end->fd, 0, LONG_WAIT_MS), POLLERR | POLLHUP);
    end_receive(end, UNREAD);
    CHECK_ERRNO(read(end->fd, &byte, 1), ECONNRESET);
    expect_unread_then_end(end, 0);
    CHECK_ERRNO(send(end->fd, "x", 1, MSG_NOSIGNAL), EPIPE);
}

CASE(close_with_unread_bytes_resets)
{
    struct pair pair = pair_with_unread();
    CHECK_OK(close(pair.client.fd));
    expect_reset(&pair.server);
}

CASE(reset_is_reported_once_by_so_error)
{
    struct pair pair = pair_with_unread();
    CHECK_OK(close(pair.client.fd));
    CHECK_EQ(poll_one(pair.server.fd, 0, LONG_WAIT_MS), POLLERR | POLLHUP);
    CHECK_EQ(get_option(pair.server.fd, SOL_SOCKET, SO_ERROR), ECONNRESET);
    CHECK_EQ(get_option(pair.server.fd, SOL_SOCKET, SO_ERROR), 0);
    expect_unread_then_end(&pair.server, UNREAD);
}

CASE(reset_fails_the_next_send)
{
    struct pair pair = pair_with_unread();
    CHECK_OK(close(pair.client.fd));
    CHECK_EQ(poll_one(pair.server.fd, 0, LONG_WAIT_MS), POLLERR | POLLHUP);
    CHECK_ERRNO(write(pair.server.fd, "x", 1), ECONNRESET);
    CHECK_ERRNO(send(pair.server.fd, "x", 1, MSG_NOSIGNAL), EPIPE);
    expect_unread_then_end(&pair.server, UNREAD);
}

static void close_lingering(struct pair *pair, int seconds)
{
    struct linger linger = {.l_onoff = 1, .l_linger = seconds}, stored;
    CHECK_OK(setsockopt(pair->client.fd, SOL_SOCKET, SO_LINGER, &linger, sizeof linger));
    CHECK_OK(
        getsockopt(pair->client.fd, SOL_SOCKET, SO_LINGER, &stored, &(socklen_t){sizeof stored}));
    CHECK_EQ(memcmp(&stored, &linger, sizeof linger), 0);
    end_receive(&pair->client, UNREAD);
    CHECK_PATH(pair->client.fd);
    CHECK_OK(close(pair->client.fd));
}

CASE(linger_of_zero_resets)
{
    struct pair pair = pair_with_unread();
    close_lingering(&pair, 0);
    expect_reset(&pair.server);
}

DIRECT_CASE(linger_does_not_wait_for_the_peer_to_read)
{
    struct pair pair = pair_with_unread();
    close_lingering(&pair, 3600);
    expect_unread_then_end(&pair.server, UNREAD);
}

static void send_last_message(struct end *end)
{
    end_receive(end, UNREAD);
    end_send(end, MESSAGE);
}

static void send_and_exit_at_once(struct end *end)
{
    send_last_message(end);
    _exit(EXIT_SUCCESS);
}

static void send_and_be_killed(struct end *end)
{
    send_last_message(end);
    raise(SIGKILL);
}

static void check_bytes_outlive_exit(void (*sender)(struct end *))
{
    struct remote remote = remote_start(sender);
    await_success(remote.process);
    expect_unread_then_end(&remote.end, UNREAD + MESSAGE);
}

DIRECT_CASE(bytes_outlive_exit)
{
    check_bytes_outlive_exit(send_last_message);
}

CASE(bytes_outlive_underscore_exit)
{
    check_bytes_outlive_exit(send_and_exit_at_once);
}

CASE(bytes_outlive_sigkill)
{
    struct remote remote = remote_start(send_and_be_killed);
    await_killed(remote.process, SIGKILL);
    end_receive(&remote.end, UNREAD + MESSAGE);
    expect_end_after_kill(remote.end.fd);
    CHECK_CARRIED(remote.end.fd, UNREAD, UNREAD);
}

static void leave_bytes_unread(struct end *end)
{
    CHECK_EQ(unread_count(end->fd), UNREAD);
}

CASE(exit_with_unread_bytes_resets)
{
    struct remote remote = remote_start(leave_bytes_unread);
    await_success(remote.process);
    expect_reset(&remote.end);
}

static void receive_and_be_killed(struct end *end)
{
    end_receive(end, UNREAD);
    raise(SIGKILL);
}

DIRECT_CASE(sender_learns_that_the_peer_was_killed)
{
    struct remote remote = remote_start(receive_and_be_killed);
    await_killed(remote.process, SIGKILL);
    send_until_refused(remote.end.fd);
    CHECK_CARRIED(remote.end.fd, UNREAD, 0);
}

CASE(nonblocking_reader_learns_that_the_peer_was_killed)
{
    struct remote remote = remote_start(receive_and_be_killed);
    end_receive(&remote.end, UNREAD);
    char byte;
    ssize_t count;
    while ((count = recv(remote.end.fd, &byte, 1, MSG_DONTWAIT)) != 0)
        CHECK(count == -1 && (errno == EAGAIN || (errno == ECONNRESET && path_is_promoted_rdma())));
    await_killed(remote.process, SIGKILL);
    CHECK_CARRIED(remote.end.fd, UNREAD, UNREAD);
}
