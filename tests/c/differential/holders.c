/* A connection stays fast beside holders that leave it alone, and is fast again when others have gone. */
#include <fcntl.h>
#include <pthread.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>

#include "successor.h"
#include "support/unseen.h"

enum { RETURN_LIMIT_MS = 10000 };

/* Another process, which does as it is told with one end of a connection. */
struct holder {
    pid_t process;
    int channel;
};

enum verb {
    SEND, SEND_URGENT, RECEIVE, RECEIVE_AT_ONCE, POLL, CLOSE, TAKE, PASS_BACK, DAEMONIZE, EXEC, EXIT
};

/* The holder sends each order back, with what has become of it. */
struct order {
    enum verb verb;
    size_t length;
    struct end end;
    struct path_info info;
    pid_t process;
};

static void exchange_descriptor(int channel, int *fd, bool is_sending)
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof *fd)] = {0};
    struct msghdr message = {
        .msg_iov = &(struct iovec){&(char){0}, 1}, .msg_iovlen = 1,
        .msg_control = control, .msg_controllen = sizeof control,
    };
    struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
    *rights = (struct cmsghdr){CMSG_LEN(sizeof *fd), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(rights), fd, sizeof *fd);
    CHECK_EQ(is_sending ? sendmsg(channel, &message, 0) : recvmsg(channel, &message, 0), 1);
    memcpy(fd, CMSG_DATA(rights), sizeof *fd);
}

static char **holder_command(int channel)
{
    static char number[16], *argv[] = {NULL, "--role", "holder", number, NULL};
    argv[0] = (char *)own_program();
    sprintf(number, "%d", channel);
    return argv;
}

static void obey(int channel)
{
    for (struct order order; read(channel, &order, sizeof order) == sizeof order;) {
        struct end *end = &order.end;
        char buffer[UNREAD];
        switch (order.verb) {
        case SEND:
            end_send(end, order.length);
            break;
        case SEND_URGENT:
            CHECK_EQ(send(end->fd, "!", 1, MSG_OOB), 1);
            break;
        case RECEIVE:
            end_receive(end, order.length);
            break;
        case RECEIVE_AT_ONCE:
            CHECK_EQ(recv(end->fd, buffer, sizeof buffer, MSG_DONTWAIT), order.length);
            stream_consume(&end->in, buffer, order.length);
            break;
        case POLL:
            CHECK_EQ(poll_one(end->fd, POLLIN, 0), POLLIN);
            break;
        case CLOSE:
            CHECK_OK(close(end->fd));
            break;
        case TAKE:
        case PASS_BACK:
            exchange_descriptor(channel, &end->fd, order.verb == PASS_BACK);
            break;
        case DAEMONIZE:
            if (CHECK_OK(fork()) != 0)
                _exit(EXIT_SUCCESS);
            break;
        case EXEC:
            /* As in a search of the PATH. */
            CHECK_EQ(execv("/no/such/program", holder_command(channel)), -1);
            CHECK_OK(execv(own_program(), holder_command(channel)));
            break;
        case EXIT:
            return;
        }
        order.info = path_info(end->fd);
        order.process = getpid();
        CHECK_EQ(write(channel, &order, sizeof order), sizeof order);
    }
}

ROLE(holder)
{
    CHECK(!getenv("RSRS_INHERITED"));
    obey(atoi(arguments[0]));
}

enum start { BY_FORK, BY_SPAWN, BY_VFORK_AND_EXEC };

static struct holder holder_start(enum start start)
{
    int channels[2];
    CHECK_OK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, channels));
    CHECK_OK(fcntl(channels[0], F_SETFD, FD_CLOEXEC));
    char **argv = holder_command(channels[1]);
    pid_t process;
    if (start == BY_FORK) {
        process = IN_CHILD(close(channels[0]); obey(channels[1]));
    } else if (start == BY_SPAWN) {
        CHECK_EQ(posix_spawn(&process, argv[0], NULL, NULL, argv, environ), 0);
    } else if ((process = vfork()) == 0) {
        execv(argv[0], argv);
        _exit(EXIT_FAILURE);
    }
    CHECK_OK(close(channels[1]));
    return (struct holder){process, channels[0]};
}

/* Moves the end's positions on, and after TAKE its number. */
static struct order tell(struct holder *holder, enum verb verb, struct end *end, size_t length)
{
    struct order order = {.verb = verb, .length = length, .end = *end};
    CHECK_EQ(write(holder->channel, &order, sizeof order), sizeof order);
    if (verb == TAKE)
        exchange_descriptor(holder->channel, &order.end.fd, true);
    if (verb != EXEC && verb != EXIT)
        CHECK_EQ(read(holder->channel, &order, sizeof order), sizeof order);
    *end = order.end;
    return order;
}

static void holder_finish(struct holder *holder)
{
    tell(holder, EXIT, &(struct end){0}, 0);
    await_success(holder->process);
}

static void holder_kill(struct holder *holder)
{
    CHECK_OK(kill(holder->process, SIGKILL));
    await_killed(holder->process, SIGKILL);
}

/* Plays ping-pong between the holder's end and `near`, and returns the holder's last report. */
static struct path_info converse(struct holder *holder, struct end *far, struct end *near, int rounds)
{
    struct path_info info = {0};
    for (int round = 0; round < rounds; round++) {
        end_send(near, MESSAGE);
        tell(holder, RECEIVE, far, MESSAGE);
        info = tell(holder, SEND, far, MESSAGE).info;
        end_receive(near, MESSAGE);
    }
    return info;
}

static void converse_until_fast(struct holder *holder, struct end *far, struct end *near)
{
    int64_t deadline = now_ms() + RETURN_LIMIT_MS;
    for (struct path_info before = converse(holder, far, near, 1), after;; before = after) {
        after = converse(holder, far, near, 1);
        if (path_expected() == PATH_TCP ||
            (after.shm_sent > before.shm_sent && after.shm_received > before.shm_received))
            return;
        if (now_ms() > deadline)
            FAIL("the holder is not fast both ways: %s", after.reason);
    }
}

/* Only the server's end goes to other programs. */
static struct pair lending(struct pair pair)
{
    CHECK_OK(fcntl(pair.client.fd, F_SETFD, FD_CLOEXEC));
    return pair;
}

static void expect_sending_on_tcp(struct pair *pair)
{
    uint64_t sent = path_fast_sent(pair->server.fd);
    pair_drain(pair);
    ping_pong(pair, 3 * BUSY_ROUNDS);
    CHECK_EQ(path_fast_sent(pair->server.fd), sent);
}

/* Only the kernel can put these writes in order for a reader that bypasses libc. */
static void take_turns_at_writing(struct holder *holder, struct pair *pair)
{
    for (int turn = 0; turn < 5; turn++) {
        end_send(&pair->server, MESSAGE);
        tell(holder, SEND, &pair->server, MESSAGE);
    }
    unseen_stream_read(&pair->client.in, pair->client.fd, 10 * MESSAGE);
}

/* Programs that are started with the socket. */

static void check_living_program(struct pair pair, enum start start)
{
    struct holder holder = holder_start(start);
    uint64_t received = path_fast_received(pair.server.fd);
    expect_sending_on_tcp(&pair);
    CHECK_CARRIED(pair.server.fd, 0, received + BUSY_ROUNDS * MESSAGE);
    take_turns_at_writing(&holder, &pair);
    end_send(&pair.client, MESSAGE);
    tell(&holder, RECEIVE, &pair.server, MESSAGE);
    holder_kill(&holder);
    finish_fast_again(&pair);
}

LANE_CASE(living_program_leaves_only_receiving_fast_until_it_is_killed)
{
    check_living_program(lending(pair_with_unread()), BY_SPAWN);
    check_living_program(lending(pair_with_unread()), BY_VFORK_AND_EXEC);
}

LANE_CASE(living_program_without_the_library_leaves_only_receiving_fast)
{
    stop_preloading();
    check_living_program(lending(pair_with_unread()), BY_SPAWN);
    check_living_program(lending(pair_connect()), BY_VFORK_AND_EXEC);
}

static void *run_command(void *command)
{
    return (void *)(intptr_t)system(command);
}

LANE_CASE(cancelled_system_leaves_the_connection_fast_again)
{
    struct pair pair = lending(pair_with_unread());
    int started[2];
    CHECK_OK(pipe(started));
    char command[64];
    snprintf(command, sizeof command, "echo >/dev/fd/%d; exec sleep 100", started[1]);
    pthread_t thread;
    void *result;
    CHECK_EQ(pthread_create(&thread, NULL, run_command, command), 0);
    CHECK_EQ(read(started[0], &(char){0}, 1), 1);
    CHECK_EQ(pthread_cancel(thread), 0);
    CHECK_EQ(pthread_join(thread, &result), 0);
    CHECK(result == PTHREAD_CANCELED);
    finish_fast_again(&pair);
}

LANE_CASE(program_finds_the_unread_bytes_and_closes_the_socket)
{
    stop_preloading();
    struct pair pair = lending(pair_with_unread());
    struct holder holder = holder_start(BY_SPAWN);
    tell(&holder, RECEIVE_AT_ONCE, &pair.server, UNREAD);
    pair_drain(&pair);
    take_turns_at_writing(&holder, &pair);
    tell(&holder, CLOSE, &pair.server, 0);
    finish_fast_again(&pair);
    holder_finish(&holder);
}

LANE_CASE(daemon_left_behind_by_a_program_keeps_sending_on_tcp)
{
    stop_preloading();
    struct pair pair = lending(pair_with_unread());
    struct holder holder = holder_start(BY_SPAWN);
    tell(&holder, DAEMONIZE, &pair.server, 0);
    await_success(holder.process);
    expect_sending_on_tcp(&pair);
    take_turns_at_writing(&holder, &pair);
    tell(&holder, EXIT, &pair.server, 0);
    finish_fast_again(&pair);
}

LANE_CASE(program_that_sends_the_socket_away_keeps_sending_on_tcp)
{
    struct pair pair = lending(pair_fast());
    struct holder holder = holder_start(BY_SPAWN);
    /* The message is never received, so no process has a descriptor for the copy. */
    struct order order = {.verb = PASS_BACK, .end = pair.server};
    CHECK_EQ(write(holder.channel, &order, sizeof order), sizeof order);
    holder_finish(&holder);
    expect_sending_on_tcp(&pair);
}

LANE_CASE(forked_child_turns_into_a_program_without_the_library)
{
    stop_preloading();
    struct pair pair = lending(pair_with_unread());
    struct holder holder = holder_start(BY_FORK);
    tell(&holder, EXEC, &pair.server, 0);
    tell(&holder, RECEIVE_AT_ONCE, &pair.server, UNREAD);
    expect_sending_on_tcp(&pair);
    take_turns_at_writing(&holder, &pair);
    holder_kill(&holder);
    finish_fast_again(&pair);
}

/* Children that were forked before the connection had a lane. */

LANE_CASE(promoted_beside_idle_and_killed_children)
{
    struct pair pair = pair_connect();
    struct holder idle = holder_start(BY_FORK), killed = holder_start(BY_FORK);
    holder_kill(&killed);
    pair_warm_up(&pair);
    holder_finish(&idle);
    finish_fast(&pair);
}

static void check_child_wakes_up(enum verb first)
{
    struct pair pair = pair_connect();
    struct holder idle = holder_start(BY_FORK), holder = holder_start(BY_FORK);
    pair_warm_up(&pair);
    pair_leave_unread(&pair, UNREAD);
    tell(&holder, first, &pair.server, first == SEND ? MESSAGE : UNREAD);
    if (first != RECEIVE_AT_ONCE)
        tell(&holder, RECEIVE_AT_ONCE, &pair.server, UNREAD);
    unseen_stream_read(&pair.client.in, pair.client.fd, UNREAD + (first == SEND ? MESSAGE : 0));
    expect_sending_on_tcp(&pair);
    take_turns_at_writing(&holder, &pair);
    holder_finish(&holder);
    finish_fast_again(&pair);
    holder_finish(&idle);
    pair_close(&pair);
}

LANE_CASE(child_from_before_the_promotion_wakes_up)
{
    check_child_wakes_up(RECEIVE_AT_ONCE);
    check_child_wakes_up(POLL);
    check_child_wakes_up(SEND);
}

LANE_CASE(child_promotes_beside_its_idle_parent_and_is_killed)
{
    struct pair pair = pair_connect();
    struct holder holder = holder_start(BY_FORK);
    converse_until_fast(&holder, &pair.server, &pair.client);
    tell(&holder, SEND, &pair.server, UNREAD);
    end_send(&pair.client, UNREAD);
    holder_kill(&holder);
    CHECK_EQ(unread_count(pair.server.fd), UNREAD);
    end_send(&pair.server, MESSAGE);
    unseen_stream_read(&pair.client.in, pair.client.fd, UNREAD + MESSAGE);
    finish_on_any_path(&pair);
}

LANE_CASE(child_takes_over_a_lane_that_its_parent_got_after_the_fork)
{
    struct pair pair = pair_connect();
    struct holder holder = holder_start(BY_FORK);
    pair_warm_up(&pair);
    leave_unread(&pair.client, &pair.server, UNREAD);
    CHECK_OK(close(pair.server.fd));
    tell(&holder, RECEIVE_AT_ONCE, &pair.server, UNREAD);
    converse_until_fast(&holder, &pair.server, &pair.client);
    holder_finish(&holder);
}

LANE_CASE(child_from_before_the_promotion_sends_urgent_data)
{
    struct pair pair = pair_connect();
    struct holder holder = holder_start(BY_FORK);
    pair_warm_up(&pair);
    leave_unread(&pair.server, &pair.client, UNREAD);
    tell(&holder, SEND_URGENT, &pair.server, 0);
    unseen_stream_read(&pair.client.in, pair.client.fd, UNREAD);
    CHECK_EQ(poll_one(pair.client.fd, POLLPRI, RETURN_LIMIT_MS), POLLPRI);
    CHECK_EQ(sockatmark(pair.client.fd), 1);
    holder_finish(&holder);
}

LANE_CASE(failed_exec_leaves_the_connection_fast_again)
{
    struct pair pair = lending(pair_with_unread());
    CHECK_EQ(execl("/no/such/program", "program", NULL), -1);
    finish_fast_again(&pair);
    pair_close(&pair);
}

/* Adoption. */

static void check_adopted_from_message(struct pair (*connect)(void))
{
    struct holder first = holder_start(BY_FORK), second = holder_start(BY_FORK);
    struct pair pair = connect();
    int own = pair.server.fd;
    tell(&first, TAKE, &pair.server, 0);
    CHECK_OK(close(own));
    tell(&first, RECEIVE, &pair.server, pair.client.out.offset - pair.server.in.offset);
    end_receive(&pair.client, pair.server.out.offset - pair.client.in.offset);
    converse_until_fast(&first, &pair.server, &pair.client);

    /* And on, by way of this process. */
    struct order order = {.verb = PASS_BACK, .end = pair.server};
    CHECK_EQ(write(first.channel, &order, sizeof order), sizeof order);
    exchange_descriptor(first.channel, &own, false);
    CHECK_EQ(read(first.channel, &order, sizeof order), sizeof order);
    holder_finish(&first);
    pair.server.fd = own;
    tell(&second, TAKE, &pair.server, 0);
    CHECK_OK(close(own));
    converse_until_fast(&second, &pair.server, &pair.client);
    holder_finish(&second);
    expect_end_of_file(pair.client.fd);
}

LANE_CASE(new_connection_is_adopted_from_a_message)
{
    check_adopted_from_message(pair_connect);
}

LANE_CASE(fast_connection_is_adopted_from_a_message)
{
    check_adopted_from_message(pair_with_unread);
}

LANE_CASE(adopter_sends_on_tcp_until_the_sender_closes)
{
    struct holder holder = holder_start(BY_FORK);
    struct pair pair = pair_fast();
    int own = pair.server.fd;
    tell(&holder, TAKE, &pair.server, 0);
    struct path_info info = converse(&holder, &pair.server, &pair.client, BUSY_ROUNDS);
    CHECK_EQ(info.shm_sent, 0);
    CHECK_EQ(info.shm_received > 0, path_expected() == PATH_SHM);
    tell(&holder, SEND, &pair.server, MESSAGE);
    stream_write(&pair.server.out, own, MESSAGE);
    unseen_stream_read(&pair.client.in, pair.client.fd, 2 * MESSAGE);
    CHECK_OK(close(own));
    converse_until_fast(&holder, &pair.server, &pair.client);
    holder_finish(&holder);
}

static void check_adopter_has_a_rival(bool is_sent_twice)
{
    struct holder holder = holder_start(BY_FORK), rival = holder_start(BY_FORK);
    struct pair pair = pair_connect();
    struct end own = pair.server, rivals = own;
    tell(&holder, TAKE, &pair.server, 0);
    if (is_sent_twice) {
        tell(&rival, TAKE, &rivals, 0);
    } else {
        holder_finish(&rival);
        rival = holder_start(BY_FORK);
    }
    CHECK_OK(close(own.fd));
    CHECK_EQ(converse(&holder, &pair.server, &pair.client, BUSY_ROUNDS).shm_sent, 0);
    tell(&holder, SEND, &pair.server, MESSAGE);
    rivals.out = pair.server.out;
    tell(&rival, SEND, &rivals, MESSAGE);
    unseen_stream_read(&pair.client.in, pair.client.fd, 2 * MESSAGE);
    holder_finish(&holder);
    holder_finish(&rival);
}

LANE_CASE(socket_that_was_sent_twice_sends_on_tcp)
{
    check_adopter_has_a_rival(true);
}

LANE_CASE(socket_whose_sender_has_forked_sends_on_tcp)
{
    check_adopter_has_a_rival(false);
}

LANE_CASE(connection_is_adopted_through_each_exec_of_its_only_holder)
{
    struct pair pair = lending(pair_fast());
    struct holder holder = holder_start(BY_FORK);
    CHECK_OK(close(pair.server.fd));
    for (int restart = 0; restart < 3; restart++) {
        converse_until_fast(&holder, &pair.server, &pair.client);
        end_send(&pair.client, UNREAD);
        tell(&holder, SEND, &pair.server, UNREAD);
        tell(&holder, EXEC, &pair.server, 0);
        tell(&holder, RECEIVE_AT_ONCE, &pair.server, UNREAD);
        end_receive(&pair.client, UNREAD);
    }
    converse_until_fast(&holder, &pair.server, &pair.client);
    holder_finish(&holder);
}

static void check_adopted_from_parent(enum start start)
{
    struct pair pair = lending(pair_fast());
    struct holder holder = holder_start(start);
    if (start == BY_FORK)
        tell(&holder, EXEC, &pair.server, 0);
    CHECK_EQ(converse(&holder, &pair.server, &pair.client, BUSY_ROUNDS).shm_sent, 0);
    take_turns_at_writing(&holder, &pair);
    CHECK_OK(close(pair.server.fd));
    converse_until_fast(&holder, &pair.server, &pair.client);
    holder_finish(&holder);
}

LANE_CASE(connection_is_adopted_through_exec_once_the_parent_closes)
{
    check_adopted_from_parent(BY_FORK);
    check_adopted_from_parent(BY_VFORK_AND_EXEC);
}

CASE(a_socket_that_was_passed_on_can_be_locked_whole)
{
    struct pair pair = pair_fast();
    int channel[2], copy = -1;
    CHECK_OK(socketpair(AF_UNIX, SOCK_STREAM, 0, channel));
    exchange_descriptor(channel[0], &pair.server.fd, true);
    exchange_descriptor(channel[1], &copy, false);
    CHECK_OK(lockf(pair.server.fd, F_TLOCK, 0));
    CHECK_OK(lockf(pair.server.fd, F_ULOCK, 0));
    struct flock whole = {.l_type = F_WRLCK};
    CHECK_OK(fcntl(pair.server.fd, F_SETLK, &whole));
    CHECK_OK(fcntl(pair.server.fd, F_OFD_GETLK, &whole));
    CHECK(whole.l_type == F_WRLCK && whole.l_start == 0 && whole.l_len == 0);
}
