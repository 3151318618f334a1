/* A connection held by several processes, and by one again. */
#include <sys/wait.h>

#include "epoll_set.h"
#include "remote.h"

/* In shared memory, so that the stream positions follow whichever process acts. */
static struct pair *shared_pair_with_unread(void)
{
    struct pair *pair = shared_memory(sizeof *pair);
    *pair = pair_with_unread();
    return pair;
}

static void use_a_little(struct end *end)
{
    end_receive(end, 10);
    end_send(end, 10);
}

CASE(parent_goes_on_after_the_child_exits)
{
    struct pair pair = pair_with_unread();
    await_success(IN_CHILD());
    finish_fast_again(&pair);
}

CASE(parent_goes_on_after_the_child_calls_underscore_exit)
{
    struct pair pair = pair_with_unread();
    await_success(IN_CHILD(_exit(EXIT_SUCCESS)));
    finish_fast_again(&pair);
}

CASE(parent_goes_on_after_the_child_closes)
{
    struct pair pair = pair_with_unread();
    pid_t child = IN_CHILD(pair_close(&pair); raise(SIGSTOP));
    CHECK_EQ(waitpid(child, NULL, WUNTRACED), child);
    finish_fast_again(&pair);
    CHECK_OK(kill(child, SIGCONT));
    await_success(child);
}

CASE(parent_goes_on_after_the_child_is_killed)
{
    struct pair pair = pair_with_unread();
    await_killed(IN_CHILD(raise(SIGKILL)), SIGKILL);
    finish_on_any_path(&pair);
}

CASE(parent_goes_on_beside_an_idle_child)
{
    struct pair pair = pair_with_unread();
    pid_t child = IN_CHILD(raise(SIGSTOP));
    CHECK_EQ(waitpid(child, NULL, WUNTRACED), child);
    pair_drain(&pair);
    ping_pong(&pair, BUSY_ROUNDS);
    CHECK_OK(kill(child, SIGCONT));
    await_success(child);
    finish_fast_again(&pair);
}

CASE(child_goes_on_after_the_parent_closes)
{
    struct pair pair = pair_with_unread();
    pid_t child = IN_CHILD(raise(SIGSTOP); finish_fast_again(&pair));
    CHECK_EQ(waitpid(child, NULL, WUNTRACED), child);
    pair_close(&pair);
    CHECK_OK(kill(child, SIGCONT));
    await_success(child);
}

CASE(parent_and_child_take_turns_on_one_end)
{
    struct pair *pair = shared_pair_with_unread();
    pid_t child = IN_CHILD(for (int turn = 0; turn < 20; turn++) {
        use_a_little(&pair->server);
        raise(SIGSTOP);
    });
    for (int turn = 0; turn < 20; turn++) {
        CHECK_EQ(waitpid(child, NULL, WUNTRACED), child);
        CHECK_EQ(unread_count(pair->server.fd), UNREAD - 20 * turn - 10);
        use_a_little(&pair->server);
        CHECK_OK(kill(child, SIGCONT));
    }
    await_success(child);
    finish_fast_again(pair);
}

CASE(child_sends_while_the_parent_receives_on_one_end)
{
    struct pair *pair = shared_pair_with_unread();
    pid_t child = IN_CHILD(end_send(&pair->server, BULK));
    pthread_t writer = once_asleep(send_bulk, &pair->client);
    pthread_t reader = once_asleep(receive_bulk, &pair->client);
    end_receive(&pair->server, BULK);
    join(writer);
    join(reader);
    await_success(child);
    finish_fast_again(pair);
}

CASE(three_generations_share_the_unread_bytes)
{
    struct pair *pair = shared_pair_with_unread();
    await_success(IN_CHILD({
        use_a_little(&pair->server);
        await_success(IN_CHILD(use_a_little(&pair->server)));
        use_a_little(&pair->server);
    }));
    finish_fast_again(pair);
}

CASE(connection_is_fast_again_after_each_fork)
{
    struct pair *pair = shared_pair_with_unread();
    for (int round = 0; round < 10; round++) {
        await_success(IN_CHILD(use_a_little(&pair->client)));
        finish_fast_again(pair);
        pair_leave_unread(pair, UNREAD);
    }
    finish_fast(pair);
}

CASE(shutdown_in_the_child_reaches_the_parent)
{
    struct pair pair = pair_with_unread();
    await_success(IN_CHILD(shut_down_writing(&pair.server)));
    CHECK_ERRNO(send(pair.server.fd, "x", 1, MSG_NOSIGNAL), EPIPE);
    pair_drain(&pair);
    expect_end_of_file(pair.client.fd);
    CHECK_CARRIED_UNTIL_RECALL(pair.client.fd, UNREAD);
}

CASE(blocking_mode_set_in_the_child_reaches_the_parent)
{
    struct pair pair = pair_with_unread();
    await_success(IN_CHILD(set_nonblocking(pair.server.fd, true)));
    end_receive(&pair.server, UNREAD);
    char byte;
    CHECK_ERRNO(read(pair.server.fd, &byte, 1), EAGAIN);
    finish_fast_again(&pair);
}

CASE(inherited_epoll_set_reports_unread_bytes)
{
    struct pair *pair = shared_pair_with_unread();
    int fd = pair->server.fd, set = set_with(fd, EPOLLIN);
    await_success(IN_CHILD(EXPECT_EVENT(set, fd, EPOLLIN); use_a_little(&pair->server)));
    EXPECT_EVENT(set, fd, EPOLLIN);
    finish_fast_again(pair);
    EXPECT_NO_EVENT(set);
    /* That wait slept, and a reader that has slept gets its next bytes through the kernel. */
    pair_warm_up(pair);
    pair_leave_unread(pair, UNREAD);
    EXPECT_EVENT(set, fd, EPOLLIN);
    finish_fast(pair);
}

CASE(registration_by_a_child_reports_later_bytes)
{
    struct pair pair = pair_fast();
    int fd = pair.server.fd, set = CHECK_OK(epoll_create1(0));
    struct epoll_event event = {.events = EPOLLIN, .data.fd = fd};
    await_success(IN_CHILD(CHECK_OK(epoll_ctl(set, EPOLL_CTL_ADD, fd, &event))));
    ping_pong(&pair, BUSY_ROUNDS);
    end_send(&pair.client, UNREAD);
    CHECK_EQ(epoll_wait(set, &event, 1, -1), 1);
    CHECK_EQ(event.data.fd, fd);
    finish_on_any_path(&pair);
}

static volatile pid_t signalled_process;

static void note_signalled_process(int signal)
{
    (void)signal;
    signalled_process = getpid();
}

CASE(signal_during_a_fork_stays_with_the_parent)
{
    struct sigaction action = {.sa_handler = note_signalled_process, .sa_flags = SA_RESTART};
    CHECK_OK(sigaction(SIGUSR1, &action, NULL));
    timer_t timer;
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1};
    CHECK_OK(timer_create(CLOCK_MONOTONIC, &event, &timer));
    CHECK_OK(timer_settime(timer, 0, &(struct itimerspec){{0, 200000}, {0, 200000}}, NULL));
    for (int round = 0; round < 200; round++)
        await_success(IN_CHILD(CHECK_NE(signalled_process, getpid())));
    CHECK_EQ(signalled_process, getpid());
}

static struct {
    struct pair pair;
    int done[2];
    pid_t child;
} beside;

static void fork_a_closer_and_send(void *unused)
{
    (void)unused;
    beside.child =
        IN_CHILD(pair_close(&beside.pair); CHECK_EQ(read(beside.done[0], &(char){0}, 1), 1));
    end_send(&beside.pair.client, 1);
}

CASE(child_closes_a_socket_that_a_thread_of_its_parent_reads)
{
    beside.pair = pair_fast();
    CHECK_OK(pipe(beside.done));
    pthread_t forker = once_asleep(fork_a_closer_and_send, NULL);
    end_receive(&beside.pair.server, 1);
    join(forker);
    CHECK_OK(close(beside.pair.server.fd));
    expect_end_of_file(beside.pair.client.fd);
    CHECK_EQ(write(beside.done[1], "x", 1), 1);
    await_success(beside.child);
}

CASE(child_makes_fast_connections_of_its_own)
{
    struct pair pair = pair_with_unread();
    await_success(IN_CHILD(struct pair own = pair_with_unread(); finish_fast(&own)));
    finish_fast_again(&pair);
}

static void answer_until_the_end(struct end *end)
{
    char request[MESSAGE];
    ssize_t count;
    while ((count = recv(end->fd, request, sizeof request, MSG_WAITALL)) == MESSAGE) {
        stream_consume(&end->in, request, MESSAGE);
        end_send(end, MESSAGE);
    }
    CHECK_EQ(count, 0);
}

static void ask_until_fast(struct end *end)
{
    int64_t deadline = now_ms() + LONG_WAIT_MS / 2;
    for (int round = 0; round < 10 || path_info(end->fd).path != path_expected(); round++) {
        if (now_ms() > deadline)
            CHECK_PATH(end->fd);
        end_send(end, MESSAGE);
        end_receive(end, MESSAGE);
    }
    shut_down_writing(end);
    expect_end_of_file(end->fd);
}

CASE(forking_server_is_promoted_in_the_child)
{
    struct pair pair = pair_connect();
    pid_t child = IN_CHILD(CHECK_OK(close(pair.client.fd)); answer_until_the_end(&pair.server));
    CHECK_OK(close(pair.server.fd));
    ask_until_fast(&pair.client);
    await_success(child);
}

CASE(worker_accepts_from_an_inherited_listener)
{
    struct address address;
    int listener = listener_open(&address);
    struct pair pair = pair_of(-1, -1);
    pid_t child = IN_CHILD({
        pair.server.fd = CHECK_OK(accept(listener, NULL, NULL));
        answer_until_the_end(&pair.server);
    });
    pair.client.fd = connect_to(&address);
    ask_until_fast(&pair.client);
    await_success(child);
}

static void check_goes_on_in_the_background(void (*body)(struct end *))
{
    struct remote remote = remote_start(body);
    await_success(remote.process);
    end_receive(&remote.end, UNREAD);
    ask_until_fast(&remote.end);
}

static void answer_in_a_child(struct end *end)
{
    IN_CHILD(end_receive(end, UNREAD); answer_until_the_end(end));
}

static void answer_as_a_daemon(struct end *end)
{
    CHECK_OK(daemon(0, 1));
    /* It has left the process group that is killed when the case ends. */
    alarm(LONG_WAIT_MS / 1000);
    end_receive(end, UNREAD);
    answer_until_the_end(end);
}

CASE(child_goes_on_after_the_parent_exits)
{
    check_goes_on_in_the_background(answer_in_a_child);
}

CASE(daemon_keeps_the_connection)
{
    check_goes_on_in_the_background(answer_as_a_daemon);
}
