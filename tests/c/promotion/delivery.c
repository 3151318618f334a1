/* Every byte that a send accepted arrives, and no header does, whatever either process does. */
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/wait.h>

#include "promotion.h"

enum { BACKLOG = 1 << 20 };

static void expect_end_of_file(int fd)
{
    char byte;
    CHECK_EQ(read(fd, &byte, 1), 0);
}

/* Starts a peer that plays ping-pong until RDMA carries it both ways, and then runs `rest`. */
static struct end start_peer(pid_t *peer, void (*rest)(struct end *))
{
    struct address address;
    int listener = listener_open(&address);
    *peer = CHECK_OK(fork());
    bool is_peer = *peer == 0;
    struct end end = end_of(is_peer ? connect_to(&address) : accept(listener, NULL, NULL), is_peer);
    CHECK_OK(close(listener));
    for (bool is_fast = false; !is_fast;) {
        if (is_peer) {
            CHECK_EQ(read(end.fd, &is_fast, 1), 1);
        } else {
            is_fast = path_fast_sent(end.fd) > 0 && path_fast_received(end.fd) > 0;
            CHECK_EQ(write(end.fd, &is_fast, 1), 1);
        }
        (is_peer ? end_send : end_receive)(&end, PING);
    }
    if (is_peer) {
        rest(&end);
        exit(EXIT_SUCCESS);
    }
    return end;
}

static void allow_backlog(int fd)
{
    int size = 2 * BACKLOG;
    CHECK_OK(setsockopt(fd, SOL_SOCKET, SO_SNDBUFFORCE, &size, sizeof size));
}

static void send_backlog(struct end *end)
{
    allow_backlog(end->fd);
    end_send(end, BACKLOG);
}

static void send_backlog_and_stop(struct end *end)
{
    send_backlog(end);
    raise(SIGSTOP);
}

static void await_stopped(pid_t peer)
{
    int status;
    CHECK_EQ(waitpid(peer, &status, WUNTRACED), peer);
    CHECK(WIFSTOPPED(status));
}

CASE(both_ends_write_a_backlog_before_they_read)
{
    struct pair pair = pair_fast();
    send_backlog(&pair.client);
    send_backlog(&pair.server);
    pair_warm_up(&pair);
}

CASE(backlog_arrives_while_its_sender_is_stopped)
{
    pid_t peer;
    struct end end = start_peer(&peer, send_backlog_and_stop);
    await_stopped(peer);
    end_receive(&end, BACKLOG);
    CHECK_OK(kill(peer, SIGCONT));
    expect_end_of_file(end.fd);
    await_success(peer);
}

/* A closed socket would answer any header for the reader's fork or shutdown with a reset. */
CASE(backlog_of_an_ended_process_survives_its_readers_fork)
{
    pid_t peer;
    struct end end = start_peer(&peer, send_backlog);
    await_success(peer);
    fork_briefly();
    CHECK_OK(shutdown(end.fd, SHUT_WR));
    end_receive(&end, BACKLOG);
    expect_end_of_file(end.fd);
}

static void send_backlog_and_shut_down(struct end *end)
{
    send_backlog(end);
    CHECK_OK(shutdown(end->fd, SHUT_RDWR));
    raise(SIGSTOP);
}

/* So would a socket that is shut both ways. */
CASE(backlog_survives_a_shutdown_of_both_directions)
{
    pid_t peer;
    struct end end = start_peer(&peer, send_backlog_and_shut_down);
    await_stopped(peer);
    fork_briefly();
    end_receive(&end, BACKLOG);
    expect_end_of_file(end.fd);
    CHECK_OK(kill(peer, SIGCONT));
    await_success(peer);
}

static atomic_int reader;

static void *read_for_ever(void *end)
{
    reader = gettid();
    end_receive(end, 1);
    return NULL;
}

static void close_under_a_reader(struct end *end)
{
    CHECK_EQ(pthread_create(&(pthread_t){0}, NULL, read_for_ever, end), 0);
    while (!reader)
        sched_yield();
    await_asleep(reader);
    end_send(end, PIECE);
    CHECK_OK(close(end->fd));
}

CASE(exit_is_clean_after_a_close_under_a_blocked_reader)
{
    pid_t peer;
    struct end end = start_peer(&peer, close_under_a_reader);
    await_success(peer);
    end_receive(&end, PIECE);
    expect_end_of_file(end.fd);
}

static void send_backlog_fork_and_exit(struct end *end)
{
    send_backlog(end);
    CHECK_OK(kill(getppid(), SIGSTOP));
    fork_briefly();
    CHECK_OK(close(end->fd));
    CHECK_OK(kill(getppid(), SIGCONT));
}

CASE(backlog_survives_the_answer_to_a_demotion_after_the_close)
{
    pid_t peer;
    struct end end = start_peer(&peer, send_backlog_fork_and_exit);
    await_success(peer);
    end_receive(&end, BACKLOG);
    expect_end_of_file(end.fd);
}

static void stop_then_send(struct end *end)
{
    raise(SIGSTOP);
    end_send(end, PIECE);
}

CASE(child_reads_on_after_a_fork_that_the_stopped_peer_missed)
{
    pid_t peer;
    struct end end = start_peer(&peer, stop_then_send);
    await_stopped(peer);
    pid_t child = CHECK_OK(fork());
    if (child == 0) {
        CHECK_OK(kill(peer, SIGCONT));
        end_receive(&end, PIECE / 2);
        exit(EXIT_SUCCESS);
    }
    await_success(child);
    end.in.offset += PIECE / 2;
    end_receive(&end, PIECE / 2);
    expect_end_of_file(end.fd);
    await_success(peer);
}

CASE(plain_program_reads_on_after_an_exec_that_the_stopped_peer_missed)
{
    pid_t peer;
    struct end end = start_peer(&peer, stop_then_send);
    await_stopped(peer);
    int output[2];
    CHECK_OK(pipe2(output, O_CLOEXEC));
    pid_t child = CHECK_OK(fork());
    if (child == 0) {
        CHECK_OK(dup2(end.fd, STDIN_FILENO));
        CHECK_OK(dup2(output[1], STDOUT_FILENO));
        CHECK_OK(kill(peer, SIGCONT));
        CHECK_OK(execle("/bin/cat", "cat", NULL, (char *[]){NULL}));
    }
    CHECK_OK(close(end.fd));
    CHECK_OK(close(output[1]));
    stream_read(&end.in, output[0], PIECE);
    expect_end_of_file(output[0]);
    await_success(child);
    await_success(peer);
}

static void send_and_be_killed(struct end *end)
{
    end_send(end, PIECE);
    end_receive(end, PING);
    raise(SIGKILL);
}

CASE(peer_that_is_killed_with_its_link_in_use_is_a_reset)
{
    /* A slow host may have had the time for a recall, after which nothing is in doubt. */
    for (bool was_on_link = false; !was_on_link;) {
        pid_t peer;
        struct end end = start_peer(&peer, send_and_be_killed);
        await_unread(end.fd, PIECE);
        end_send(&end, PING);
        await_killed(peer, SIGKILL);
        uint64_t before = path_fast_received(end.fd);
        end_receive(&end, PIECE);
        was_on_link = path_fast_received(end.fd) > before;
        if (was_on_link)
            CHECK_ERRNO(read(end.fd, &(char){0}, 1), ECONNRESET);
        CHECK_OK(close(end.fd));
    }
}
