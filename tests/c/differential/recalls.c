/* What a program sees when the peer takes unread bytes back out of the ring, or cannot. */
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "epoll_set.h"
#include "remote.h"

static ino_t inode_of(int fd)
{
    struct stat status;
    CHECK_OK(fstat(fd, &status));
    return status.st_ino;
}

/* A link holds less than a ring. */
static size_t fast_share(size_t length)
{
    return path_expected() == PATH_RDMA ? MIN(length, 48 * 1024) : length;
}

static void await_recall(int fd)
{
    CHECK_EQ(unseen_poll(fd, POLLIN, LONG_WAIT_MS), POLLIN);
}

RECALL_CASE(slow_reader_loses_nothing_and_returns_to_the_lane)
{
    struct pair pair = pair_with_unread();
    await_recall(pair.server.fd);
    CHECK_EQ(unread_count(pair.server.fd), UNREAD);
    finish_fast(&pair);
}

/* On RDMA the subprocess closes the descriptor that wakes the set, and the next link makes another. */
static void check_sleeper_after_subprocess(uint32_t mode, bool waits_between)
{
    struct pair pair = pair_fast();
    int set = set_with(pair.server.fd, EPOLLIN | mode);
    for (int round = 0; round < 3; round++) {
        pthread_t sender = once_asleep(send_message, &pair.client);
        AWAIT_EVENT(set, pair.server.fd, EPOLLIN);
        join(sender);
        end_receive(&pair.server, MESSAGE);
        CHECK_EQ(system("true"), 0);
        if (waits_between)
            EXPECT_NO_EVENT(set);
        pair_warm_up(&pair);
    }
    finish_fast(&pair);
}

RECALL_CASE(epoll_wakes_on_the_fast_path_after_a_subprocess)
{
    check_sleeper_after_subprocess(0, true);
    check_sleeper_after_subprocess(0, false);
}

RECALL_CASE(edge_triggered_epoll_wakes_on_the_fast_path_after_a_subprocess)
{
    check_sleeper_after_subprocess(EPOLLET, true);
    check_sleeper_after_subprocess(EPOLLET, false);
}

/* The kernel's window takes only a part of them at first. */
RECALL_CASE(bytes_that_the_program_has_seen_stay_readable_during_a_recall)
{
    static char bytes[400 * 1024];
    struct pair pair = pair_fast();
    stream_fill(&pair.client.out, bytes, sizeof bytes);
    pair.client.out.offset += CHECK_OK(send(pair.client.fd, bytes, sizeof bytes, MSG_DONTWAIT));
    await_unread(pair.server.fd, 48 * 1024);
    int seen = unread_count(pair.server.fd);
    CHECK_CARRIED(pair.client.fd, fast_share(sizeof bytes), 0);
    await_recall(pair.server.fd);
    CHECK_GE(unread_count(pair.server.fd), seen);
    CHECK_EQ(recv(pair.server.fd, bytes, seen, MSG_PEEK | MSG_DONTWAIT), seen);
    stream_compare(&pair.server.in, bytes, seen);
    CHECK_EQ(recv(pair.server.fd, bytes, seen, MSG_DONTWAIT), seen);
    stream_consume(&pair.server.in, bytes, seen);
    finish_fast(&pair);
}

static void wait_for_the_end(struct end *end)
{
    CHECK(poll_one(end->fd, POLLRDHUP, -1));
}

static void expect_no_child(void)
{
    CHECK_ERRNO(waitpid(-1, NULL, WNOHANG | __WALL), ECHILD);
}

RECALL_CASE(new_user_gets_the_real_socket_with_its_options)
{
    CHECK_OK(prctl(PR_SET_CHILD_SUBREAPER, 1));
    struct pair pair = pair_with_unread();
    int fd = pair.server.fd, nodelay = -1;
    ino_t inode = inode_of(fd);
    CHECK(fdopen(fd, "r"));
    CHECK_EQ(inode_of(fd), inode);
    CHECK_EQ(unseen_poll(fd, POLLIN, 0), POLLIN);
    CHECK_OK(getsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &nodelay, &(socklen_t){sizeof nodelay}));
    CHECK_EQ(nodelay, 0);
    expect_no_child();
    unseen_stream_read(&pair.server.in, fd, UNREAD);
    finish_on_any_path(&pair);
}

RECALL_CASE(hand_over_does_not_wait_for_a_peer_that_is_stopped)
{
    struct remote remote = remote_start(wait_for_the_end);
    ino_t inode = inode_of(remote.end.fd);
    CHECK_OK(kill(remote.process, SIGSTOP));
    CHECK_OK(waitid(P_PID, remote.process, &(siginfo_t){0}, WSTOPPED));
    CHECK(fdopen(remote.end.fd, "r"));
    CHECK_EQ(inode_of(remote.end.fd), inode);
    /* On RDMA all unread bytes are the writer's again, and come when it goes on. */
    size_t early = path_expected() == PATH_RDMA ? 0 : UNREAD / 2;
    end_receive(&remote.end, early);
    CHECK_OK(kill(remote.process, SIGCONT));
    unseen_stream_read(&remote.end.in, remote.end.fd, UNREAD - early);
    shut_down_writing(&remote.end);
    await_success(remote.process);
}

static void read_unread_and_die(struct end *end)
{
    end_receive(end, UNREAD);
    raise(SIGKILL);
}

static void read_to_the_end_unseen(struct end *end)
{
    unseen_stream_read(&end->in, end->fd, UNREAD);
    ssize_t last = unseen_read(end->fd, &(char){0}, 1);
    /* See expect_end_after_kill. */
    CHECK(last == 0 || (last == -ECONNRESET && path_is_promoted_rdma()));
}

RECALL_CASE(hand_over_after_the_writers_death_needs_no_process)
{
    CHECK_OK(prctl(PR_SET_CHILD_SUBREAPER, 1));
    struct remote remote = remote_start(read_unread_and_die);
    await_killed(remote.process, SIGKILL);
    CHECK(fdopen(remote.end.fd, "r"));
    expect_no_child();
    read_to_the_end_unseen(&remote.end);
}

RECALL_CASE(child_that_inherits_the_socket_gets_a_dead_writers_bytes)
{
    struct remote remote = remote_start(read_unread_and_die);
    await_killed(remote.process, SIGKILL);
    await_success(IN_CHILD(read_to_the_end_unseen(&remote.end)));
    expect_end_of_file(remote.end.fd);
}

static void die(struct end *end)
{
    (void)end;
    raise(SIGKILL);
}

enum finder { BY_POLL, BY_EPOLL, BY_SO_ERROR, BY_READ, BY_UNSEEN_POLL, FINDERS };

RECALL_CASE(peer_that_is_killed_with_bytes_unread_resets_the_connection)
{
    for (enum finder finder = 0; finder < FINDERS; finder++) {
        struct remote remote = remote_start(die);
        int fd = remote.end.fd;
        struct epoll_event event = {0};
        end_receive(&remote.end, UNREAD);
        await_killed(remote.process, SIGKILL);
        if (finder == BY_POLL)
            CHECK_EQ(poll_one(fd, POLLIN, -1), POLLIN | POLLERR | POLLHUP);
        if (finder == BY_EPOLL) {
            CHECK_EQ(epoll_wait(set_with(fd, EPOLLIN), &event, 1, -1), 1);
            CHECK_EQ(event.events, EPOLLIN | EPOLLERR | EPOLLHUP);
        }
        if (finder == BY_UNSEEN_POLL)
            CHECK_EQ(unseen_poll(fd, 0, -1), POLLERR | POLLHUP);
        if (finder == BY_READ)
            CHECK_ERRNO(read(fd, &(char){0}, 1), ECONNRESET);
        else
            CHECK_EQ(get_option(fd, SOL_SOCKET, SO_ERROR), ECONNRESET);
        expect_end_of_file(fd);
        CHECK_ERRNO(send(fd, "", 1, MSG_NOSIGNAL), EPIPE);
    }
}

RECALL_CASE(small_buffers_bound_the_bytes_in_flight)
{
    struct address address;
    int listener = listener_open(&address), client = test_socket(0);
    set_option(listener, SOL_SOCKET, SO_RCVBUF, 4096);
    set_option(client, SOL_SOCKET, SO_SNDBUF, 4096);
    CHECK_OK(connect(client, SOCKADDR(&address), address.length));
    struct pair pair = pair_of(client, CHECK_OK(accept(listener, NULL, NULL)));
    pair_warm_up(&pair);
    fill_until_full(&pair.client);
    CHECK_LE(pair.client.out.offset - pair.server.in.offset, 64 * 1024);
    finish_fast(&pair);
}

RECALL_CASE(buffer_that_shrinks_leaves_room_for_what_was_sent)
{
    static char bytes[300 * 1024];
    struct pair pair = pair_connect();
    size_t sent;
    uint64_t before;
    /* On a slow machine a timed recall can come during the fill, and TCP then takes the send. */
    do {
        pair_warm_up(&pair);
        stream_fill(&pair.client.out, bytes, sizeof bytes);
        before = path_fast_sent(pair.client.fd);
        pair.client.out.offset += sent = CHECK_OK(send(pair.client.fd, bytes, sizeof bytes, MSG_DONTWAIT));
    } while (path_expected() != PATH_TCP && path_fast_sent(pair.client.fd) == before);
    CHECK_CARRIED(pair.client.fd, before + sent, 0);
    set_option(pair.client.fd, SOL_SOCKET, SO_SNDBUF, 4096);
    CHECK_OK(close(pair.client.fd));
    unseen_stream_read(&pair.server.in, pair.server.fd, sent);
}

LANE_CASE(owner_stays_fast_beside_a_holder_that_does_not_use_the_socket)
{
    struct pair pair = pair_fast();
    int go[2];
    CHECK_OK(pipe(go));
    pid_t child = IN_CHILD(CHECK_EQ(read(go[0], &(char){0}, 1), 1));
    finish_fast(&pair);
    pair_leave_unread(&pair, UNREAD);
    CHECK_EQ(write(go[1], "", 1), 1);
    await_success(child);
    finish_fast(&pair);
}

static void fork_an_heir_and_die(struct end *end)
{
    int go[2];
    CHECK_OK(pipe(go));
    if (CHECK_OK(fork()) == 0) {
        CHECK_OK(close(go[1]));
        CHECK_EQ(read(go[0], &(char){0}, 1), 0);
        end->out.offset += MESSAGE;
        end_receive(end, UNREAD);
        end_send(end, MESSAGE);
        exit(EXIT_SUCCESS);
    }
    end_send(end, MESSAGE);
    raise(SIGKILL);
}

RECALL_CASE(holder_recalls_what_a_dead_owner_has_left_before_it_writes)
{
    struct remote remote = remote_start(fork_an_heir_and_die);
    await_killed(remote.process, SIGKILL);
    unseen_stream_read(&remote.end.in, remote.end.fd, UNREAD + 2 * MESSAGE);
    CHECK_EQ(unseen_read(remote.end.fd, &(char){0}, 1), 0);
}

RECALL_CASE(holder_that_waits_in_an_inherited_set_hears_of_new_bytes)
{
    struct pair pair = pair_fast();
    int set = set_with(pair.server.fd, EPOLLIN);
    pid_t child = IN_CHILD({
        CHECK_EQ(epoll_wait(set, &(struct epoll_event){0}, 1, -1), 1);
        end_receive(&pair.server, MESSAGE);
    });
    await_asleep(child);
    uint64_t before = path_fast_sent(pair.client.fd);
    end_send(&pair.client, MESSAGE);
    /* Through the ring it would wake the child only by a timer. */
    CHECK_EQ(path_fast_sent(pair.client.fd), before);
    await_success(child);
    pair.server.in.offset += MESSAGE;
    finish_fast_again(&pair);
}
