/* sendfile and splice. */
#include <sys/mman.h>
#include <sys/sendfile.h>

#include "fixture.h"

/* A file, positioned at its start, that holds the next `length` bytes of the end's stream. */
static int file_of_next_bytes(struct end *end, size_t length)
{
    int file = CHECK_OK(memfd_create("contents", 0));
    stream_write(&end->out, file, length);
    CHECK_OK(lseek(file, 0, SEEK_SET));
    return file;
}

DIRECT_CASE(sendfile_advances_the_offset_that_it_is_given)
{
    struct pair pair = pair_with_unread();
    int file = file_of_next_bytes(&pair.client, 2 * MESSAGE);
    off_t offset = 0;
    CHECK_EQ(sendfile(pair.client.fd, file, &offset, MESSAGE), MESSAGE);
    CHECK_EQ(offset, MESSAGE);
    off64_t wide_offset = offset;
    CHECK_EQ(sendfile64(pair.client.fd, file, &wide_offset, MESSAGE), MESSAGE);
    CHECK_EQ(wide_offset, 2 * MESSAGE);
    CHECK_EQ(lseek(file, 0, SEEK_CUR), 0);
    end_send(&pair.client, MESSAGE);
    finish_fast(&pair);
}

DIRECT_CASE(sendfile_advances_the_file_and_stops_at_its_end)
{
    struct pair pair = pair_with_unread();
    int file = file_of_next_bytes(&pair.client, 2 * MESSAGE);
    CHECK_EQ(sendfile(pair.client.fd, file, NULL, 0), 0);
    CHECK_EQ(sendfile(pair.client.fd, file, NULL, MESSAGE), MESSAGE);
    CHECK_EQ(lseek(file, 0, SEEK_CUR), MESSAGE);
    CHECK_EQ(sendfile(pair.client.fd, file, NULL, BULK), MESSAGE);
    CHECK_EQ(sendfile(pair.client.fd, file, NULL, BULK), 0);
    finish_fast(&pair);
}

DIRECT_CASE(sendfile_uses_the_fast_path)
{
    struct pair pair = pair_fast();
    int file = file_of_next_bytes(&pair.client, UNREAD);
    uint64_t before = path_fast_sent(pair.client.fd);
    CHECK_EQ(sendfile(pair.client.fd, file, NULL, UNREAD), UNREAD);
    CHECK_CARRIED(pair.client.fd, before + UNREAD, 0);
    finish_fast(&pair);
}

/* The library serves these two calls in parts, and the signal may come during any. Nobody reads. */
static void check_signal_ends_the_call(int flags, bool is_file)
{
    static char bytes[8 * 1024];
    static struct mmsghdr messages[UIO_MAXIOV];
    struct iovec part = {bytes, sizeof bytes};
    for (size_t index = 0; index < COUNT(messages); index++)
        messages[index].msg_hdr = (struct msghdr){.msg_iov = &part, .msg_iovlen = 1};
    int file = CHECK_OK(memfd_create("zeros", 0)), size = COUNT(messages) * sizeof bytes;
    CHECK_OK(ftruncate(file, size));
    struct pair pair = pair_fast();
    set_option(pair.client.fd, SOL_SOCKET, SO_SNDBUF, 128 * 1024);
    uint64_t before = path_fast_sent(pair.client.fd);
    count_signal(SIGUSR1, flags);
    pthread_t signaller = once_asleep(interrupt_main_thread, NULL);
    ssize_t sent = is_file ? sendfile(pair.client.fd, file, NULL, size)
                           : sendmmsg(pair.client.fd, messages, COUNT(messages), 0) * (ssize_t)sizeof bytes;
    CHECK(sent > 0 && sent < size);
    join(signaller);
    CHECK_CARRIED(pair.client.fd, before + 1, 0);
}

DIRECT_REGRESSION(signal_ends_a_blocked_sendfile)
{
    check_signal_ends_the_call(0, true);
    check_signal_ends_the_call(SA_RESTART, true);
}

DIRECT_REGRESSION(signal_ends_a_blocked_sendmmsg)
{
    check_signal_ends_the_call(0, false);
    check_signal_ends_the_call(SA_RESTART, false);
}

DIRECT_CASE(sendfile_blocks_until_all_is_sent)
{
    struct pair pair = pair_with_unread();
    int file = file_of_next_bytes(&pair.client, BULK);
    pthread_t reader = once_asleep(receive_bulk, &pair.server);
    CHECK_EQ(sendfile(pair.client.fd, file, NULL, BULK), BULK);
    join(reader);
    finish_fast(&pair);
}

DIRECT_CASE(nonblocking_sendfile_consumes_only_what_it_sent)
{
    struct pair pair = pair_with_unread();
    set_option(pair.client.fd, SOL_SOCKET, SO_SNDBUF, 64 * 1024);
    set_nonblocking(pair.client.fd, true);
    int file = file_of_next_bytes(&pair.client, BULK);
    for (off_t sent = 0, received = 0; sent < BULK;) {
        ssize_t count = sendfile(pair.client.fd, file, NULL, BULK);
        if (count < 0) {
            CHECK_EQ(errno, EAGAIN);
            end_receive(&pair.server, sent - received);
            received = sent;
            CHECK_EQ(poll_one(pair.client.fd, POLLOUT, LONG_WAIT_MS), POLLOUT);
        } else {
            CHECK_GT(count, 0);
            sent += count;
        }
        CHECK_EQ(lseek(file, 0, SEEK_CUR), sent);
    }
    finish_fast(&pair);
}

DIRECT_CASE(sendfile_rejects_bad_sources)
{
    struct pair pair = pair_with_unread();
    int write_only = CHECK_OK(open("/dev/null", O_WRONLY));
    int file = CHECK_OK(memfd_create("empty", 0));
    CHECK_ERRNO(sendfile(pair.client.fd, -1, NULL, 1), EBADF);
    CHECK_ERRNO(sendfile(pair.client.fd, write_only, NULL, 1), EBADF);
    CHECK_ERRNO(sendfile(pair.client.fd, file, &(off_t){-1}, 1), EINVAL);
    CHECK_ERRNO(sendfile(pair.client.fd, pair.server.fd, NULL, 1), EINVAL);
    finish_fast(&pair);
}

CASE(sendfile_from_a_socket_into_a_pipe)
{
    struct pair pair = pair_with_unread();
    int pipes[2];
    CHECK_OK(pipe(pipes));
    ssize_t moved = sendfile(pipes[1], pair.server.fd, NULL, UNREAD);
    CHECK_GT(moved, 0);
    stream_read(&pair.server.in, pipes[0], moved);
    finish_fast(&pair);
}

CASE(splice_into_a_socket_keeps_the_order)
{
    struct pair pair = pair_with_unread();
    int pipes[2];
    CHECK_OK(pipe(pipes));
    for (int round = 0; round < 10; round++) {
        stream_write(&pair.client.out, pipes[1], MESSAGE);
        CHECK_EQ(splice(pipes[0], NULL, pair.client.fd, NULL, BULK, round % 2 ? SPLICE_F_MORE : 0),
                 MESSAGE);
        end_send(&pair.client, MESSAGE);
        end_receive(&pair.server, 2 * MESSAGE);
    }
    finish_fast(&pair);
}

static void receive_by_splice(struct end *end, size_t length)
{
    int pipes[2];
    CHECK_OK(pipe(pipes));
    while (length > 0) {
        ssize_t moved = splice(end->fd, NULL, pipes[1], NULL, length, 0);
        CHECK_GT(moved, 0);
        stream_read(&end->in, pipes[0], moved);
        length -= moved;
    }
}

CASE(splice_out_of_a_socket_starts_with_the_unread_bytes)
{
    struct pair pair = pair_with_unread();
    receive_by_splice(&pair.server, 10);
    CHECK_EQ(unread_count(pair.server.fd), UNREAD - 10);
    pthread_t writer = once_asleep(send_bulk, &pair.client);
    receive_by_splice(&pair.server, UNREAD - 10 + BULK);
    join(writer);
    finish_fast(&pair);
}

CASE(splice_into_a_full_pipe_loses_nothing)
{
    struct pair pair = pair_with_unread();
    int pipes[2];
    CHECK_OK(pipe(pipes));
    stream_write(&(struct stream){0}, pipes[1], CHECK_OK(fcntl(pipes[1], F_SETPIPE_SZ, 1)));
    CHECK_ERRNO(splice(pair.server.fd, NULL, pipes[1], NULL, UNREAD, SPLICE_F_NONBLOCK), EAGAIN);
    CHECK_EQ(unread_count(pair.server.fd), UNREAD);
    finish_fast(&pair);
}

CASE(splice_sees_an_empty_socket_and_its_end)
{
    struct pair pair = pair_with_unread();
    int pipes[2];
    CHECK_OK(pipe(pipes));
    receive_by_splice(&pair.server, UNREAD);
    set_nonblocking(pair.server.fd, true);
    CHECK_ERRNO(splice(pair.server.fd, NULL, pipes[1], NULL, 1, 0), EAGAIN);
    set_nonblocking(pair.server.fd, false);
    shut_down_writing(&pair.client);
    CHECK_EQ(splice(pair.server.fd, NULL, pipes[1], NULL, 1, 0), 0);
    CHECK_PATH(pair.server.fd);
}

CASE(splice_relays_between_two_connections)
{
    struct pair front = pair_with_unread(), back = pair_with_unread();
    int pipes[2];
    CHECK_OK(pipe(pipes));
    ssize_t moved = splice(front.server.fd, NULL, pipes[1], NULL, BULK, SPLICE_F_MOVE);
    CHECK_GT(moved, 0);
    CHECK_EQ(splice(pipes[0], NULL, back.client.fd, NULL, moved, SPLICE_F_MOVE), moved);
    end_receive(&back.server, UNREAD);
    stream_read(&front.server.in, back.server.fd, moved);
    finish_fast(&front);
    finish_fast(&back);
}

CASE(splice_rejects_bad_arguments)
{
    struct pair pair = pair_with_unread();
    int pipes[2];
    CHECK_OK(pipe(pipes));
    CHECK_ERRNO(splice(pair.server.fd, NULL, pair.client.fd, NULL, 1, 0), EINVAL);
    CHECK_ERRNO(splice(pair.server.fd, NULL, pipes[0], NULL, 1, 0), EBADF);
    CHECK_ERRNO(splice(pair.server.fd, NULL, pipes[1], &(off64_t){0}, 1, 0), ESPIPE);
    finish_fast(&pair);
}
