/* The MSG_ flags. */
#include "fixture.h"

DIRECT_CASE(peek_leaves_the_bytes)
{
    struct pair pair = pair_with_unread();
    char buffer[2 * UNREAD];
    for (size_t left = UNREAD; left > 0; left -= UNREAD / 4) {
        CHECK_EQ(recv(pair.server.fd, buffer, sizeof buffer, MSG_PEEK), left);
        stream_compare(&pair.server.in, buffer, left);
        CHECK_EQ(unread_count(pair.server.fd), left);
        end_receive(&pair.server, UNREAD / 4);
    }
    CHECK_ERRNO(recv(pair.server.fd, buffer, 1, MSG_PEEK | MSG_DONTWAIT), EAGAIN);
    finish_fast(&pair);
}

DIRECT_CASE(peek_sees_across_many_writes)
{
    struct pair pair = pair_with_unread();
    char buffer[UNREAD + 500];
    for (int i = 0; i < 500; i++)
        end_send(&pair.client, 1);
    await_unread(pair.server.fd, sizeof buffer);
    CHECK_EQ(recv(pair.server.fd, buffer, sizeof buffer, MSG_PEEK), sizeof buffer);
    stream_compare(&pair.server.in, buffer, sizeof buffer);
    finish_fast(&pair);
}

static void check_waits_for_a_message(int flags, size_t unread)
{
    struct pair pair = pair_with_unread();
    char buffer[UNREAD + MESSAGE];
    end_receive(&pair.server, UNREAD - unread);
    pthread_t writer = once_asleep(send_message, &pair.client);
    ssize_t count = recv(pair.server.fd, buffer, unread + MESSAGE, flags);
    CHECK_GE(count, flags & MSG_WAITALL ? unread + MESSAGE : 1);
    stream_compare(&pair.server.in, buffer, count);
    if (!(flags & MSG_PEEK))
        pair.server.in.offset += count;
    join(writer);
    finish_fast(&pair);
}

DIRECT_CASE(peek_waits_for_bytes)
{
    check_waits_for_a_message(MSG_PEEK, 0);
}

DIRECT_CASE(waitall_waits_for_the_rest)
{
    check_waits_for_a_message(MSG_WAITALL, UNREAD);
}

DIRECT_CASE(waitall_with_peek_waits_for_the_rest)
{
    check_waits_for_a_message(MSG_WAITALL | MSG_PEEK, UNREAD);
}

DIRECT_CASE(waitall_gathers_more_than_any_buffer)
{
    struct pair pair = pair_with_unread();
    static char buffer[UNREAD + BULK];
    pthread_t writer = once_asleep(send_bulk, &pair.client);
    CHECK_EQ(recv(pair.server.fd, buffer, sizeof buffer, MSG_WAITALL), sizeof buffer);
    stream_consume(&pair.server.in, buffer, sizeof buffer);
    join(writer);
    finish_fast(&pair);
}

static void expect_short_waitall(struct end *end, int flags)
{
    char buffer[2 * UNREAD];
    CHECK_EQ(recv(end->fd, buffer, sizeof buffer, MSG_WAITALL | flags), UNREAD);
    stream_consume(&end->in, buffer, UNREAD);
}

DIRECT_CASE(waitall_yields_to_dontwait)
{
    struct pair pair = pair_with_unread();
    expect_short_waitall(&pair.server, MSG_DONTWAIT);
    finish_fast(&pair);
}

DIRECT_CASE(waitall_is_cut_short_by_a_timeout)
{
    struct pair pair = pair_with_unread();
    set_timeout(pair.server.fd, SO_RCVTIMEO, SHORT_WAIT_MS);
    expect_short_waitall(&pair.server, 0);
    set_timeout(pair.server.fd, SO_RCVTIMEO, 0);
    finish_fast(&pair);
}

DIRECT_CASE(waitall_is_cut_short_by_a_signal)
{
    struct pair pair = pair_with_unread();
    count_signal(SIGUSR1, SA_RESTART);
    pthread_t interrupter = once_asleep(interrupt_main_thread, NULL);
    expect_short_waitall(&pair.server, 0);
    join(interrupter);
    finish_fast(&pair);
}

DIRECT_CASE(waitall_is_cut_short_by_end_of_file)
{
    struct pair pair = pair_with_unread();
    pthread_t closer = once_asleep(shut_down_writing, &pair.client);
    expect_short_waitall(&pair.server, 0);
    join(closer);
    expect_end_of_file(pair.server.fd);
    CHECK_PATH(pair.server.fd);
}

DIRECT_CASE(trunc_discards_without_copying)
{
    struct pair pair = pair_with_unread();
    char buffer[10] = "untouched";
    CHECK_EQ(recv(pair.server.fd, buffer, sizeof buffer, MSG_TRUNC), sizeof buffer);
    CHECK_EQ(strcmp(buffer, "untouched"), 0);
    char *volatile nowhere = NULL;
    CHECK_EQ(recv(pair.server.fd, nowhere, 90, MSG_TRUNC), 90);
    pair.server.in.offset += 100;
    CHECK_EQ(recv(pair.server.fd, nowhere, 2 * UNREAD, MSG_TRUNC | MSG_PEEK), UNREAD - 100);
    finish_fast(&pair);
}

static void send_with(struct end *end, int flags)
{
    char buffer[MESSAGE];
    stream_produce(&end->out, buffer, sizeof buffer);
    CHECK_EQ(send(end->fd, buffer, sizeof buffer, flags), sizeof buffer);
}

DIRECT_CASE(more_keeps_the_order)
{
    struct pair pair = pair_with_unread();
    for (int round = 0; round < 20; round++) {
        send_with(&pair.client, MSG_MORE);
        send_with(&pair.client, MSG_MORE);
        send_with(&pair.client, 0);
        end_receive(&pair.server, 3 * MESSAGE);
    }
    finish_fast(&pair);
}

DIRECT_CASE(more_with_no_sequel_still_arrives)
{
    struct pair pair = pair_with_unread();
    send_with(&pair.client, MSG_MORE);
    finish_fast(&pair);
}

DIRECT_CASE(harmless_send_flags_are_accepted)
{
    struct pair pair = pair_with_unread();
    const int flags[] = {MSG_NOSIGNAL, MSG_DONTWAIT, MSG_EOR, MSG_DONTROUTE, MSG_CONFIRM};
    for (size_t i = 0; i < COUNT(flags); i++)
        send_with(&pair.client, flags[i]);
    finish_fast(&pair);
}

CASE(error_queue_is_empty_despite_unread_bytes)
{
    struct pair pair = pair_with_unread();
    char byte;
    CHECK_ERRNO(recv(pair.server.fd, &byte, 1, MSG_ERRQUEUE), EAGAIN);
    finish_fast(&pair);
}

static void send_urgent_byte(struct pair *pair)
{
    CHECK_EQ(send(pair->client.fd, "!", 1, MSG_OOB), 1);
    end_send(&pair->client, MESSAGE);
    CHECK_EQ(poll_one(pair->server.fd, POLLPRI, LONG_WAIT_MS), POLLPRI);
}

static void read_up_to_the_mark(struct end *end)
{
    char buffer[2 * UNREAD];
    CHECK_EQ(sockatmark(end->fd), 0);
    CHECK_EQ(read(end->fd, buffer, sizeof buffer), UNREAD);
    stream_consume(&end->in, buffer, UNREAD);
    CHECK_EQ(sockatmark(end->fd), 1);
}

CASE(urgent_byte_arrives_out_of_band)
{
    struct pair pair = pair_with_unread();
    char byte;
    CHECK_ERRNO(recv(pair.client.fd, &byte, 1, MSG_OOB), EINVAL);
    send_urgent_byte(&pair);
    CHECK_EQ(recv(pair.server.fd, &byte, 1, MSG_OOB), 1);
    CHECK_EQ(byte, '!');
    read_up_to_the_mark(&pair.server);
    finish_on_any_path(&pair);
}

CASE(urgent_byte_arrives_inline)
{
    struct pair pair = pair_with_unread();
    set_option(pair.server.fd, SOL_SOCKET, SO_OOBINLINE, 1);
    send_urgent_byte(&pair);
    read_up_to_the_mark(&pair.server);
    char byte;
    CHECK_EQ(read(pair.server.fd, &byte, 1), 1);
    CHECK_EQ(byte, '!');
    finish_on_any_path(&pair);
}

CASE(ignored_urgent_byte_is_skipped)
{
    struct pair pair = pair_with_unread();
    send_urgent_byte(&pair);
    pair_drain(&pair);
    ping_pong(&pair, BUSY_ROUNDS);
    finish_on_any_path(&pair);
}

CASE(zero_copy_send_is_acknowledged)
{
    struct pair pair = pair_with_unread();
    static char buffer[MESSAGE];
    set_option(pair.client.fd, SOL_SOCKET, SO_ZEROCOPY, 1);
    stream_produce(&pair.client.out, buffer, sizeof buffer);
    CHECK_EQ(send(pair.client.fd, buffer, sizeof buffer, MSG_ZEROCOPY), sizeof buffer);
    end_receive(&pair.server, UNREAD + MESSAGE);

    CHECK_EQ(poll_one(pair.client.fd, 0, LONG_WAIT_MS), POLLERR);
    char control[128];
    struct msghdr header = {.msg_control = control, .msg_controllen = sizeof control};
    CHECK_EQ(recvmsg(pair.client.fd, &header, MSG_ERRQUEUE), 0);
    CHECK(CMSG_FIRSTHDR(&header));
    finish_on_any_path(&pair);
}
