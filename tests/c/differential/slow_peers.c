/* A peer that is slow, but keeps advancing, must not hold a call that may not wait for it. */
#include <sys/mman.h>
#include <sys/sendfile.h>

#include "remote.h"

enum {
    OFFERED = 256 << 20,
    /* Several times what the socket's buffers and the ring hold together. */
    MOST_TAKEN = 32 << 20,
    PARTS = 1024,
    SIP = 32 * 1024,
    ROUNDS = 20,
};

/* Stays awake, because only a peer that is awake is waited for. */
static void dawdle(int microseconds)
{
    for (int64_t start = now_us(); now_us() - start < microseconds;) {
    }
}

static void sip_until_the_end(struct end *end)
{
    static char buffer[SIP];
    set_option(end->fd, SOL_SOCKET, SO_RCVBUF, 64 * 1024);
    end_receive(end, UNREAD);
    for (ssize_t count; (count = CHECK_OK(read(end->fd, buffer, SIP))) != 0; dawdle(100))
        if (buffer[count - 1] == '?')
            CHECK_EQ(write(end->fd, "!", 1), 1);
}

static char *zeros(void)
{
    static char *memory;
    memory = memory ?: mmap(NULL, OFFERED, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

static void expect_short_counts(ssize_t (*offer)(int fd))
{
    struct remote remote = remote_start(sip_until_the_end);
    int fd = remote.end.fd;
    set_option(fd, SOL_SOCKET, SO_SNDBUF, 64 * 1024);
    end_receive(&remote.end, UNREAD);
    for (int round = 0; round < ROUNDS; round++) {
        /* The reader catches up, so that each offer begins on the fast path. */
        for (int ping = 0; ping < 4; ping++) {
            CHECK_EQ(write(fd, "?", 1), 1);
            CHECK_EQ(read(fd, &(char){0}, 1), 1);
        }
        CHECK_LT(CHECK_OK(offer(fd)), MOST_TAKEN);
        set_nonblocking(fd, false);
        set_timeout(fd, SO_SNDTIMEO, 0);
    }
    CHECK_CARRIED(fd, UNREAD, UNREAD);
    CHECK_OK(shutdown(fd, SHUT_WR));
    remote_finish(&remote);
}

static ssize_t offer_by_send(int fd)
{
    return send(fd, zeros(), OFFERED, MSG_DONTWAIT);
}

static ssize_t offer_with_a_timeout(int fd)
{
    set_timeout(fd, SO_SNDTIMEO, 4);
    return write(fd, zeros(), OFFERED);
}

static ssize_t offer_by_sendfile(int fd)
{
    int file = CHECK_OK(memfd_create("zeros", 0));
    CHECK_OK(ftruncate(file, OFFERED));
    set_nonblocking(fd, true);
    ssize_t sent = sendfile(fd, file, NULL, OFFERED);
    CHECK_OK(close(file));
    return sent;
}

static ssize_t offer_by_sendmmsg(int fd)
{
    static struct mmsghdr messages[PARTS];
    struct iovec part = {zeros(), 2 * SIP};
    for (int index = 0; index < PARTS; index++)
        messages[index].msg_hdr = (struct msghdr){.msg_iov = &part, .msg_iovlen = 1};
    return CHECK_OK(sendmmsg(fd, messages, PARTS, MSG_DONTWAIT)) * part.iov_len;
}

REGRESSION(slow_reader_does_not_hold_a_nonblocking_send)
{
    expect_short_counts(offer_by_send);
}

REGRESSION(slow_reader_does_not_hold_a_send_past_its_timeout)
{
    expect_short_counts(offer_with_a_timeout);
}

REGRESSION(slow_reader_does_not_hold_a_nonblocking_sendfile)
{
    expect_short_counts(offer_by_sendfile);
}

REGRESSION(slow_reader_does_not_hold_a_nonblocking_sendmmsg)
{
    expect_short_counts(offer_by_sendmmsg);
}

static void drip_until_told(struct end *end)
{
    end_receive(end, UNREAD);
    set_option(end->fd, IPPROTO_TCP, TCP_NODELAY, 1);
    while (!poll_one(end->fd, POLLIN, 0)) {
        end_send(end, 1);
        dawdle(20);
    }
    expect_end_of_file(end->fd);
}

REGRESSION(slow_writer_does_not_hold_a_receive_past_its_timeout)
{
    /* Within the timeout the writer sends a few thousand. */
    static char buffer[200000];
    struct remote remote = remote_start(drip_until_told);
    int fd = remote.end.fd;
    set_timeout(fd, SO_RCVTIMEO, 100);
    ssize_t count = CHECK_OK(recv(fd, buffer, sizeof buffer, MSG_WAITALL));
    CHECK_LT(count, 100000);
    stream_consume(&remote.end.in, buffer, count);
    CHECK_CARRIED(fd, UNREAD, UNREAD);
    set_timeout(fd, SO_RCVTIMEO, 0);
    CHECK_OK(shutdown(fd, SHUT_WR));
    while ((count = CHECK_OK(read(fd, buffer, sizeof buffer))) != 0)
        stream_consume(&remote.end.in, buffer, count);
    await_success(remote.process);
}

enum { TIMEOUT_MS = 2000, WARM_UP_ROUNDS = 20 };

/* After these, the receive that follows a last request begins to wait on the fast path. */
static void answer_requests(struct end *end)
{
    end_receive(end, UNREAD);
    for (int round = 0; round < WARM_UP_ROUNDS; round++) {
        end_receive(end, 1);
        end_send(end, 1);
    }
    end_receive(end, 1);
}

static void make_requests(struct end *end, int replies_to_leave)
{
    end_receive(end, UNREAD);
    for (int round = 0; round < WARM_UP_ROUNDS; round++) {
        end_send(end, 1);
        if (round < WARM_UP_ROUNDS - replies_to_leave)
            end_receive(end, 1);
    }
    end_send(end, 1);
}

/* Sends a byte shortly before the reader's timeout, and another that only a second timeout would meet. */
static void send_late_and_too_late(struct end *end)
{
    answer_requests(end);
    for (int sent = 0; sent < 2 && !poll_one(end->fd, POLLIN, TIMEOUT_MS * 9 / 10); sent++)
        end_send(end, 1);
    expect_end_of_file(end->fd);
}

static void expect_one_timeout_for_the_whole_receive(int unread)
{
    char buffer[MESSAGE];
    struct remote remote = remote_start(send_late_and_too_late);
    int fd = remote.end.fd;
    set_timeout(fd, SO_RCVTIMEO, TIMEOUT_MS);
    make_requests(&remote.end, unread);
    ssize_t count = recv(fd, buffer, sizeof buffer, MSG_WAITALL);
    if (count < 0)
        CHECK_EQ(errno, EAGAIN);
    CHECK_LT(count, unread + 2);
    stream_consume(&remote.end.in, buffer, MAX(count, 0));
    CHECK_CARRIED(fd, UNREAD, UNREAD);
    set_timeout(fd, SO_RCVTIMEO, 0);
    CHECK_OK(shutdown(fd, SHUT_WR));
    while ((count = CHECK_OK(read(fd, buffer, sizeof buffer))) != 0)
        stream_consume(&remote.end.in, buffer, count);
    await_success(remote.process);
}

REGRESSION(late_first_byte_does_not_renew_the_receive_timeout)
{
    expect_one_timeout_for_the_whole_receive(0);
}

REGRESSION(late_further_byte_does_not_renew_the_receive_timeout)
{
    expect_one_timeout_for_the_whole_receive(1);
}

static void send_bulk_after_a_pause(struct end *end)
{
    answer_requests(end);
    /* Longer than a reader naps. */
    CHECK_EQ(poll_one(end->fd, POLLIN, 500), 0);
    end_send(end, BULK);
    expect_end_of_file(end->fd);
}

REGRESSION(receive_with_a_timeout_gets_all_that_comes_in_pieces)
{
    static char buffer[1 + BULK];
    struct remote remote = remote_start(send_bulk_after_a_pause);
    int fd = remote.end.fd;
    set_timeout(fd, SO_RCVTIMEO, 10 * LONG_WAIT_MS);
    make_requests(&remote.end, 1);
    CHECK_EQ(recv(fd, buffer, sizeof buffer, MSG_WAITALL), sizeof buffer);
    stream_consume(&remote.end.in, buffer, sizeof buffer);
    CHECK_CARRIED(fd, UNREAD, UNREAD);
    CHECK_OK(shutdown(fd, SHUT_WR));
    remote_finish(&remote);
}

static void send_urgent_byte_after_a_pause(struct end *end)
{
    answer_requests(end);
    CHECK_EQ(poll_one(end->fd, POLLIN, 500), 0);
    CHECK_EQ(send(end->fd, "!", 1, MSG_OOB), 1);
    expect_end_of_file(end->fd);
}

static void expect_receive_to_end_at_the_urgent_mark(int timeout_ms)
{
    char buffer[MESSAGE];
    struct remote remote = remote_start(send_urgent_byte_after_a_pause);
    int fd = remote.end.fd;
    set_timeout(fd, SO_RCVTIMEO, timeout_ms);
    make_requests(&remote.end, 1);
    CHECK_EQ(recv(fd, buffer, sizeof buffer, MSG_WAITALL), 1);
    stream_consume(&remote.end.in, buffer, 1);
    CHECK_EQ(recv(fd, buffer, 1, MSG_OOB), 1);
    CHECK_CARRIED(fd, UNREAD, UNREAD);
    CHECK_OK(shutdown(fd, SHUT_WR));
    remote_finish(&remote);
}

LANE_CASE(receive_that_has_bytes_ends_at_a_later_urgent_mark)
{
    expect_receive_to_end_at_the_urgent_mark(0);
}

LANE_CASE(receive_with_a_timeout_ends_at_a_later_urgent_mark)
{
    expect_receive_to_end_at_the_urgent_mark(100 * LONG_WAIT_MS);
}
