/* Vectors, batches, empty transfers and large ones. */
#include "fixture.h"

enum { PIECES = 1024, PIECE = 3, BATCH = 4, PART = UNREAD / BATCH };

/* In falling order in memory, so that one long copy cannot pass for many short ones. */
static void scatter(struct iovec *vector, char (*pieces)[PIECE])
{
    for (int i = 0; i < PIECES; i++)
        vector[i] = (struct iovec){pieces[PIECES - 1 - i], PIECE};
}

DIRECT_CASE(vectors_of_1024_pieces)
{
    struct pair pair = pair_with_unread();
    char pieces[PIECES][PIECE];
    struct iovec vector[PIECES];
    struct msghdr header = {.msg_iov = vector, .msg_iovlen = PIECES};
    scatter(vector, pieces);

    for (int by_header = 0; by_header < 2; by_header++) {
        for (int i = 0; i < PIECES; i++)
            stream_produce(&pair.client.out, vector[i].iov_base, PIECE);
        CHECK_EQ(by_header ? sendmsg(pair.client.fd, &header, 0)
                           : writev(pair.client.fd, vector, PIECES),
                 sizeof pieces);
        await_unread(pair.server.fd, UNREAD + sizeof pieces);
        CHECK_EQ(by_header ? recvmsg(pair.server.fd, &header, 0)
                           : readv(pair.server.fd, vector, PIECES),
                 sizeof pieces);
        for (int i = 0; i < PIECES; i++)
            stream_consume(&pair.server.in, vector[i].iov_base, PIECE);
    }
    finish_fast(&pair);
}

DIRECT_CASE(empty_pieces_are_skipped)
{
    struct pair pair = pair_with_unread();
    char buffer[20];
    struct iovec vector[] = {{NULL, 0}, {buffer, 10}, {NULL, 0}, {buffer + 10, 10}, {buffer, 0}};
    stream_produce(&pair.client.out, buffer, sizeof buffer);
    CHECK_EQ(writev(pair.client.fd, vector, COUNT(vector)), sizeof buffer);
    CHECK_EQ(readv(pair.server.fd, vector, COUNT(vector)), sizeof buffer);
    stream_consume(&pair.server.in, buffer, sizeof buffer);
    finish_fast(&pair);
}

DIRECT_CASE(empty_sends_deliver_nothing)
{
    struct pair pair = pair_with_unread();
    end_receive(&pair.server, UNREAD);
    int fd = pair.client.fd;
    CHECK_EQ(write(fd, "", 0), 0);
    CHECK_EQ(send(fd, NULL, 0, 0), 0);
    CHECK_EQ(writev(fd, &(struct iovec){0}, 1), 0);
    CHECK_EQ(writev(fd, &(struct iovec){0}, 0), 0);
    CHECK_EQ(sendmsg(fd, &(struct msghdr){0}, 0), 0);
    CHECK_EQ(sendmmsg(fd, &(struct mmsghdr){0}, 0, 0), 0);
    CHECK_EQ(poll_one(pair.server.fd, POLLIN, 0), 0);
    finish_fast(&pair);
}

DIRECT_CASE(empty_receives_take_nothing)
{
    struct pair pair = pair_with_unread();
    int fd = pair.server.fd;
    char byte;
    CHECK_EQ(read(fd, &byte, 0), 0);
    CHECK_EQ(recv(fd, NULL, 0, 0), 0);
    CHECK_EQ(readv(fd, &(struct iovec){0}, 1), 0);
    CHECK_EQ(recvmsg(fd, &(struct msghdr){0}, 0), 0);
    CHECK_EQ(unread_count(fd), UNREAD);
    finish_fast(&pair);
}

DIRECT_CASE(empty_read_does_not_wait_but_empty_recv_would)
{
    struct pair pair = pair_with_unread();
    end_receive(&pair.server, UNREAD);
    char byte;
    CHECK_EQ(read(pair.server.fd, &byte, 0), 0);
    CHECK_EQ(readv(pair.server.fd, &(struct iovec){0}, 1), 0);
    CHECK_ERRNO(recv(pair.server.fd, &byte, 0, MSG_DONTWAIT), EAGAIN);
    finish_fast(&pair);
}

DIRECT_CASE(receive_reports_no_address_control_or_flags)
{
    struct pair pair = pair_with_unread();
    char buffer[10], control[64];
    struct address from = {.length = sizeof from.storage};
    CHECK_EQ(recvfrom(pair.server.fd, buffer, sizeof buffer, 0, SOCKADDR(&from), &from.length),
             sizeof buffer);
    CHECK_EQ(from.length, 0);
    stream_consume(&pair.server.in, buffer, sizeof buffer);

    struct msghdr header = {
        .msg_name = &from.storage,
        .msg_namelen = sizeof from.storage,
        .msg_iov = &(struct iovec){buffer, sizeof buffer},
        .msg_iovlen = 1,
        .msg_control = control,
        .msg_controllen = sizeof control,
        .msg_flags = MSG_TRUNC,
    };
    CHECK_EQ(recvmsg(pair.server.fd, &header, 0), sizeof buffer);
    CHECK_EQ(header.msg_namelen, 0);
    CHECK_EQ(header.msg_controllen, 0);
    CHECK_EQ(header.msg_flags, 0);
    stream_consume(&pair.server.in, buffer, sizeof buffer);
    finish_fast(&pair);
}

struct batch {
    char parts[BATCH][PART];
    struct iovec vectors[BATCH];
    struct mmsghdr messages[BATCH];
};

static void batch_prepare(struct batch *batch)
{
    for (int i = 0; i < BATCH; i++) {
        batch->vectors[i] = (struct iovec){batch->parts[i], PART};
        batch->messages[i] =
            (struct mmsghdr){.msg_hdr = {.msg_iov = &batch->vectors[i], .msg_iovlen = 1}};
    }
}

DIRECT_CASE(sendmmsg_and_recvmmsg_move_whole_batches)
{
    struct pair pair = pair_with_unread();
    struct batch batch;
    batch_prepare(&batch);
    stream_produce(&pair.client.out, batch.parts, sizeof batch.parts);
    CHECK_EQ(sendmmsg(pair.client.fd, batch.messages, BATCH, 0), BATCH);
    for (int i = 0; i < BATCH; i++)
        CHECK_EQ(batch.messages[i].msg_len, PART);

    for (int round = 0; round < 2; round++) {
        batch_prepare(&batch);
        CHECK_EQ(recvmmsg(pair.server.fd, batch.messages, BATCH, MSG_WAITALL, NULL), BATCH);
        for (int i = 0; i < BATCH; i++)
            CHECK_EQ(batch.messages[i].msg_len, PART);
        stream_consume(&pair.server.in, batch.parts, sizeof batch.parts);
    }
    finish_fast(&pair);
}

static void check_short_batch(int flags, struct timespec *timeout, int expected)
{
    struct pair pair = pair_with_unread();
    struct batch batch;
    batch_prepare(&batch);
    end_receive(&pair.server, UNREAD - 2 * PART);
    CHECK_EQ(recvmmsg(pair.server.fd, batch.messages, BATCH, flags, timeout), expected);
    stream_consume(&pair.server.in, batch.parts, expected * PART);
    finish_fast(&pair);
}

DIRECT_CASE(recvmmsg_waitforone_returns_what_is_there)
{
    check_short_batch(MSG_WAITFORONE, NULL, 2);
}

static void check_signal_ends_the_batch(struct pair pair)
{
    struct batch batch;
    batch_prepare(&batch);
    deliver(&pair.client, &pair.server, 2 * PART);
    count_signal(SIGUSR1, SA_RESTART);
    pthread_t signaller = once_asleep(interrupt_main_thread, NULL);
    CHECK_EQ(recvmmsg(pair.server.fd, batch.messages, BATCH, 0, NULL), 2);
    join(signaller);
    stream_consume(&pair.server.in, batch.parts, 2 * PART);
    /* Linux leaves an internal error number for the next call. */
    get_option(pair.server.fd, SOL_SOCKET, SO_ERROR);
    pair_warm_up(&pair);
    finish_fast(&pair);
}

DIRECT_REGRESSION(signal_ends_a_recvmmsg_that_has_messages_in_spite_of_sa_restart)
{
    check_signal_ends_the_batch(pair_fast());
    check_signal_ends_the_batch(pair_connect());
}

DIRECT_CASE(recvmmsg_dontwait_returns_what_is_there)
{
    check_short_batch(MSG_DONTWAIT, NULL, 2);
}

DIRECT_CASE(recvmmsg_checks_its_timeout_after_each_message)
{
    check_short_batch(0, &(struct timespec){0}, 1);
}

DIRECT_CASE(rwf_nowait_does_not_block)
{
    struct pair pair = pair_with_unread();
    char buffer[UNREAD];
    struct iovec vector = {buffer, sizeof buffer};
    CHECK_EQ(preadv2(pair.server.fd, &vector, 1, -1, RWF_NOWAIT), UNREAD);
    stream_consume(&pair.server.in, buffer, UNREAD);
    CHECK_ERRNO(preadv2(pair.server.fd, &vector, 1, -1, RWF_NOWAIT), EAGAIN);

    for (ssize_t sent = 0; sent >= 0; sent = pwritev2(pair.client.fd, &vector, 1, -1, RWF_NOWAIT)) {
        pair.client.out.offset += sent;
        stream_fill(&pair.client.out, buffer, sizeof buffer);
    }
    CHECK_EQ(errno, EAGAIN);
    finish_fast(&pair);
}

DIRECT_CASE(one_receive_takes_all_that_has_arrived)
{
    struct pair pair = pair_with_unread();
    char buffer[2 * UNREAD];
    /* Far more writes than the ring has records, so that both paths hold some. */
    for (int i = 0; i < 500; i++)
        end_send(&pair.client, 1);
    await_unread(pair.server.fd, UNREAD + 500);
    CHECK_EQ(read(pair.server.fd, buffer, sizeof buffer), UNREAD + 500);
    stream_consume(&pair.server.in, buffer, UNREAD + 500);
    finish_fast(&pair);
}

DIRECT_CASE(both_directions_fill_up_and_drain)
{
    struct pair pair = pair_with_unread();
    fill_until_full(&pair.client);
    fill_until_full(&pair.server);
    finish_fast(&pair);
}

DIRECT_CASE(bulk_flows_both_ways_at_once)
{
    struct pair pair = pair_with_unread();
    pthread_t threads[] = {
        once_asleep(send_bulk, &pair.client),
        once_asleep(send_bulk, &pair.server),
        once_asleep(receive_bulk, &pair.client),
    };
    end_receive(&pair.server, BULK);
    for (size_t i = 0; i < COUNT(threads); i++)
        join(threads[i]);
    finish_fast(&pair);
}

DIRECT_CASE(successful_calls_leave_errno_alone)
{
    struct pair pair = pair_with_unread();
    errno = EDOM;
    pair_drain(&pair);
    ping_pong(&pair, BUSY_ROUNDS);
    CHECK_EQ(poll_one(pair.server.fd, POLLIN, 1), 0);
    CHECK_EQ(errno, EDOM);
    finish_fast(&pair);
}
