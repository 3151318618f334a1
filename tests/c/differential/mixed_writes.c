/* A hand-over while unread bytes in the ring are followed by some that bypassed the writer's hooks. */
#include <sys/wait.h>

#include "successor.h"

enum { LATER = 3 * MESSAGE };

/* Both ways of writing take turns, behind what remote_start has left unread. */
static void write_both_ways(struct end *end)
{
    unseen_stream_write(&end->out, end->fd, MESSAGE);
    usleep(SHORT_WAIT_MS * 1000);
    end_send(end, MESSAGE);
    unseen_stream_write(&end->out, end->fd, MESSAGE);
    end_receive(end, UNREAD + MESSAGE);
    end_send(end, MESSAGE);
    end_receive(end, MESSAGE);
}

static struct remote remote_with_later_bytes(void)
{
    struct remote remote = remote_start(write_both_ways);
    await_unread(remote.end.fd, UNREAD + LATER);
    CHECK_CARRIED(remote.end.fd, UNREAD, 0);
    stop_preloading();
    return remote;
}

static void check_successor(struct remote *remote, int input)
{
    int fd = remote->end.fd;
    char **argv = successor_command(&remote->end, input, fd, UNREAD + LATER)->argv;
    await_success(IN_CHILD({
        if (input != fd)
            CHECK_OK(dup2(fd, input));
        CHECK_OK(execv(argv[0], argv));
    }));
    remote_finish(remote);
}

LANE_CASE(standard_input_gets_mixed_writes_in_order)
{
    struct remote remote = remote_with_later_bytes();
    check_successor(&remote, STDIN_FILENO);
}

LANE_CASE(spawned_program_gets_mixed_writes_in_order)
{
    struct remote remote = remote_with_later_bytes();
    int fd = remote.end.fd;
    CHECK_EQ(system(successor_command(&remote.end, fd, fd, UNREAD + LATER)->line), 0);
    remote_finish(&remote);
}

LANE_CASE(mixed_writes_can_be_handed_over_long_after)
{
    struct remote remote = remote_with_later_bytes();
    end_receive(&remote.end, MESSAGE);
    /* Long enough for the writer's timed recall to fail. */
    usleep(500 * 1000);
    CHECK(fdopen(remote.end.fd, "r"));
    unseen_stream_read(&remote.end.in, remote.end.fd, UNREAD + LATER - MESSAGE);
    successor_play(&remote.end, 0);
    remote_finish(&remote);
}

static void become_successor(struct end *end)
{
    await_unread(end->fd, UNREAD + MESSAGE);
    stop_preloading();
    char **argv = successor_command(end, end->fd, end->fd, UNREAD + MESSAGE)->argv;
    CHECK_OK(execv(argv[0], argv));
}

LANE_CASE(new_program_gets_mixed_writes_in_order)
{
    struct remote remote = remote_start(become_successor);
    unseen_stream_write(&remote.end.out, remote.end.fd, MESSAGE);
    successor_meet(&remote.end);
    remote_finish(&remote);
}

LANE_CASE(long_mixed_writes_are_handed_over_whole)
{
    for (size_t length = 1; length < 200 * 1024; length = length * 7 + 1) {
        struct pair pair = pair_with_unread();
        end_send(&pair.client, length);
        unseen_stream_write(&pair.client.out, pair.client.fd, MIN(length, 4096));
        CHECK(fdopen(pair.server.fd, "r"));
        end_send(&pair.client, MESSAGE);
        unseen_stream_read(&pair.server.in, pair.server.fd, pair.client.out.offset - pair.server.in.offset);
        finish_on_any_path(&pair);
    }
}

enum { PIECES = 200 };

/* It gives up at a reset. */
static void *keep_writing_past_libc(void *pointer)
{
    struct end *end = pointer;
    char piece[MESSAGE];
    for (int count = 0; count < PIECES; count++, usleep(count % 8 * 20)) {
        stream_produce(&end->out, piece, sizeof piece);
        if (unseen_write(end->fd, piece, sizeof piece) != sizeof piece)
            break;
    }
    return NULL;
}

/* A write that coincides with the recall leaves the order in doubt, and only a reset is safe then. */
LANE_CASE(mixed_writes_that_go_on_during_a_hand_over_never_show_a_gap)
{
    signal(SIGPIPE, SIG_IGN);
    for (int round = 0; round < 10; round++) {
        struct pair pair = pair_with_unread();
        pthread_t writer;
        CHECK_EQ(pthread_create(&writer, NULL, keep_writing_past_libc, &pair.client), 0);
        await_unread(pair.server.fd, UNREAD + MESSAGE);
        CHECK(fdopen(pair.server.fd, "r"));
        char bytes[4096];
        for (ssize_t count, left = UNREAD + PIECES * MESSAGE; left != 0; left -= count) {
            count = unseen_read(pair.server.fd, bytes, sizeof bytes);
            if (count == -ECONNRESET && path_expected() != PATH_TCP)
                break;
            CHECK_GT(count, 0);
            stream_consume(&pair.server.in, bytes, count);
        }
        join(writer);
    }
}

LANE_CASE(fork_beside_mixed_writes_that_go_on_never_resets)
{
    for (int round = 0; round < 20; round++) {
        struct pair pair = pair_with_unread();
        pthread_t writer;
        CHECK_EQ(pthread_create(&writer, NULL, keep_writing_past_libc, &pair.client), 0);
        await_unread(pair.server.fd, UNREAD + MESSAGE);
        await_success(IN_CHILD());
        end_receive(&pair.server, UNREAD + PIECES * MESSAGE);
        join(writer);
    }
}

/* The parent's reads find the bytes in the ring. */
LANE_CASE(fork_beside_a_stopped_writer_of_mixed_writes_loses_nothing)
{
    struct remote remote = remote_with_later_bytes();
    CHECK_OK(kill(remote.process, SIGSTOP));
    CHECK_OK(waitid(P_PID, remote.process, &(siginfo_t){0}, WSTOPPED));
    await_success(IN_CHILD());
    end_receive(&remote.end, UNREAD + MESSAGE);
    CHECK_OK(kill(remote.process, SIGCONT));
    successor_play(&remote.end, LATER - MESSAGE);
    remote_finish(&remote);
}
