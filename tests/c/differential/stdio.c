/* glibc's streams make system calls that no hook sees. */
#include <stdarg.h>
#include <sys/wait.h>

#include "epoll_set.h"
#include "fortified.h"
#include "remote.h"

static FILE *open_stream(int fd, const char *mode)
{
    FILE *stream = fdopen(fd, mode);
    CHECK(stream);
    CHECK_EQ(fileno(stream), fd);
    return stream;
}

static void receive_by_stdio(struct end *end, FILE *input, size_t length)
{
    char buffer[UNREAD + MESSAGE];
    CHECK_EQ(fread(buffer, 1, length, input), length);
    stream_consume(&end->in, buffer, length);
}

static void send_by_stdio(struct end *end, FILE *output)
{
    char buffer[MESSAGE];
    stream_produce(&end->out, buffer, sizeof buffer);
    CHECK_EQ(fwrite(buffer, 1, sizeof buffer, output), sizeof buffer);
    CHECK_EQ(fflush(output), 0);
}

static void converse_by_stdio(struct pair *pair, FILE *input, FILE *output)
{
    send_by_stdio(&pair->server, output);
    receive_by_stdio(&pair->server, input, UNREAD);
    end_receive(&pair->client, UNREAD + MESSAGE);
    for (int round = 0; round < 10; round++) {
        ping_pong(pair, BUSY_ROUNDS / 20);
        end_send(&pair->client, MESSAGE);
        receive_by_stdio(&pair->server, input, MESSAGE);
        send_by_stdio(&pair->server, output);
        end_receive(&pair->client, MESSAGE);
    }
    finish_on_any_path(pair);
}

CASE(fdopen_reads_the_unread_bytes_and_fclose_ends_the_stream)
{
    struct pair pair = pair_with_unread();
    FILE *input = open_stream(pair.server.fd, "r");
    FILE *output = open_stream(CHECK_OK(dup(pair.server.fd)), "w");
    converse_by_stdio(&pair, input, output);
    CHECK_EQ(fclose(input), 0);
    CHECK_EQ(fclose(output), 0);
    expect_end_of_file(pair.client.fd);
}

CASE(standard_streams_read_the_unread_bytes)
{
    struct pair pair = pair_with_unread();
    CHECK_EQ(dup2(pair.server.fd, STDIN_FILENO), STDIN_FILENO);
    CHECK_OK(close(STDOUT_FILENO));
    CHECK_EQ(dup(pair.server.fd), STDOUT_FILENO);
    converse_by_stdio(&pair, stdin, stdout);
}

CASE(socket_born_as_standard_input_works_with_stdio)
{
    struct address address;
    int listener = listener_open(&address), client = connect_to(&address);
    CHECK_OK(close(STDIN_FILENO));
    CHECK_EQ(accept(listener, NULL, NULL), STDIN_FILENO);
    struct pair pair = pair_of(client, STDIN_FILENO);
    ping_pong(&pair, BUSY_ROUNDS);
    end_send(&pair.client, MESSAGE);
    receive_by_stdio(&pair.server, stdin, MESSAGE);
    finish_on_any_path(&pair);
}

CASE(fdopen_at_both_ends)
{
    struct pair pair = pair_with_unread();
    receive_by_stdio(&pair.server, open_stream(pair.server.fd, "r"), UNREAD);
    receive_by_stdio(&pair.client, open_stream(pair.client.fd, "r"), UNREAD);
    finish_on_any_path(&pair);
}

CASE(fdopen_after_the_peer_has_closed)
{
    struct pair pair = pair_with_unread();
    end_receive(&pair.client, UNREAD);
    CHECK_OK(close(pair.client.fd));
    FILE *input = open_stream(pair.server.fd, "r");
    receive_by_stdio(&pair.server, input, UNREAD);
    CHECK_EQ(fgetc(input), EOF);
    CHECK(feof(input) && !ferror(input));
}

CASE(hand_over_keeps_duplicates_flags_and_epoll_entries)
{
    struct pair pair = pair_with_unread();
    int fd = pair.server.fd, copy = CHECK_OK(fcntl(fd, F_DUPFD_CLOEXEC, 0)),
        set = set_with(copy, EPOLLIN);
    set_nonblocking(fd, true);
    open_stream(fd, "r");
    CHECK_EQ(fcntl(fd, F_GETFD), 0);
    CHECK_EQ(fcntl(copy, F_GETFD), FD_CLOEXEC);
    CHECK(fcntl(copy, F_GETFL) & O_NONBLOCK);
    AWAIT_EVENT(set, copy, EPOLLIN);
    await_unread(copy, UNREAD);
    stream_read(&pair.server.in, copy, UNREAD);
    EXPECT_NO_EVENT(set);
    end_send(&pair.client, MESSAGE);
    AWAIT_EVENT(set, copy, EPOLLIN);
    control(set, EPOLL_CTL_DEL, copy, 0);
    finish_on_any_path(&pair);
}

CASE(hand_over_carries_bulk_and_half_close)
{
    struct pair pair = pair_with_unread();
    fill_until_full(&pair.client);
    open_stream(pair.server.fd, "r");
    pair_drain(&pair);
    shut_down_writing(&pair.client);
    expect_end_of_file(pair.server.fd);
    pthread_t reader = once_asleep(receive_bulk, &pair.client);
    end_send(&pair.server, BULK);
    shut_down_writing(&pair.server);
    join(reader);
    expect_end_of_file(pair.client.fd);
}

CASE(hand_over_shows_the_program_no_child)
{
    struct pair pair = pair_with_unread();
    count_signal(SIGCHLD, 0);
    receive_by_stdio(&pair.server, open_stream(pair.server.fd, "r"), UNREAD);
    CHECK_ERRNO(waitpid(-1, NULL, WNOHANG), ECHILD);
    finish_on_any_path(&pair);
    CHECK_EQ(signals_seen, 0);
}

static void leave_output_to_exit(struct end *end)
{
    char buffer[MESSAGE];
    end_receive(end, UNREAD);
    stream_produce(&end->out, buffer, sizeof buffer);
    CHECK_EQ(fwrite(buffer, 1, sizeof buffer, open_stream(end->fd, "w")), sizeof buffer);
}

CASE(exit_flushes_a_stream_on_a_socket)
{
    struct remote remote = remote_start(leave_output_to_exit);
    end_receive(&remote.end, UNREAD + MESSAGE);
    remote_finish(&remote);
}

typedef int (*printer)(int fd, const char *format, ...);

/* Enough arguments to spill out of the integer registers, and one in a vector register. */
static void check_printer(printer print)
{
    struct pair pair = pair_with_unread();
    static const char expected[] = "1 2 3 4 5 6 7.5 eight";
    char text[sizeof expected] = "";
    for (int round = 0; round < 3; round++) {
        size_t before = pair.client.out.offset - pair.server.in.offset;
        CHECK_EQ(print(pair.client.fd, "%d %d %d %d %d %d %.1f %s", 1, 2, 3, 4, 5, 6, 7.5, "eight"),
                 strlen(expected));
        end_send(&pair.client, MESSAGE);
        end_receive(&pair.server, before);
        CHECK_EQ(recv(pair.server.fd, text, strlen(expected), MSG_WAITALL), strlen(expected));
        CHECK_EQ(strcmp(text, expected), 0);
        pair_drain(&pair);
        ping_pong(&pair, BUSY_ROUNDS / 3);
    }
    finish_on_any_path(&pair);
}

#define PRINTER_CASE(name, call)                            \
    static int by_##name(int fd, const char *format, ...)   \
    {                                                       \
        va_list arguments;                                  \
        va_start(arguments, format);                        \
        int length = call;                                  \
        va_end(arguments);                                  \
        return length;                                      \
    }                                                       \
    CASE(name##_keeps_the_order)                            \
    {                                                       \
        check_printer(by_##name);                           \
    }

PRINTER_CASE(vdprintf, vdprintf(fd, format, arguments))
PRINTER_CASE(vdprintf_chk, __vdprintf_chk(fd, 1, format, arguments))

CASE(dprintf_keeps_the_order)
{
    check_printer(dprintf);
}

CASE(dprintf_chk_keeps_the_order)
{
    struct pair pair = pair_with_unread();
    char text[8] = "";
    CHECK_EQ(__dprintf_chk(pair.client.fd, 1, "%d %.1f", 123, 4.5), 7);
    end_send(&pair.client, MESSAGE);
    end_receive(&pair.server, UNREAD);
    CHECK_EQ(recv(pair.server.fd, text, 7, MSG_WAITALL), 7);
    CHECK_EQ(strcmp(text, "123 4.5"), 0);
    finish_on_any_path(&pair);
}
