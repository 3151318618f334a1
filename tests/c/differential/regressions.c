/* Rare orders of events that once went wrong. */
#include <sys/wait.h>

#include <dlfcn.h>

#include "epoll_set.h"
#include "remote.h"

CASE(epoll_reports_bytes_after_a_lap_of_plain_reads)
{
    struct pair pair = pair_fast();
    int set = set_with(pair.server.fd, EPOLLIN);
    for (int lap = 0; lap < 40; lap++) {
        CHECK_EQ(epoll_wait(set, &(struct epoll_event){0}, 1, 0), 0);
        ping_pong(&pair, 200);
        deliver(&pair.client, &pair.server, 1);
        EXPECT_EVENT(set, pair.server.fd, EPOLLIN);
        end_receive(&pair.server, 1);
    }
    finish_fast(&pair);
}

CASE(wait_without_a_timeout_ends_beside_a_polled_set)
{
    /* In this order, or `held` could stand still for long enough to be recalled, which repeats its edge. */
    struct pair twice = pair_fast(), held = pair_with_unread();
    int set = set_with(held.server.fd, EPOLLIN | EPOLLET);
    control(set, EPOLL_CTL_ADD, twice.server.fd, EPOLLIN);
    CHECK_EQ(poll_one(set_with(twice.server.fd, EPOLLIN), POLLIN, 0), 0);
    EXPECT_EVENT(set, held.server.fd, EPOLLIN);
    EXPECT_NO_EVENT(set);
    finish_fast(&held);
}

static void send_and_die(struct end *end)
{
    end_receive(end, UNREAD + 1);
    end_send(end, MESSAGE);
    raise(SIGKILL);
}

CASE(edge_triggered_reader_finds_the_end_after_a_kill)
{
    struct remote remote = remote_start(send_and_die);
    int fd = remote.end.fd, set = set_with(fd, EPOLLIN | EPOLLET);
    end_receive(&remote.end, UNREAD);
    expect_nothing_to_read(fd);
    end_send(&remote.end, 1);
    await_killed(remote.process, SIGKILL);
    CHECK(poll_one(fd, POLLRDHUP, LONG_WAIT_MS) & POLLRDHUP);
    struct epoll_event event;
    CHECK_EQ(epoll_wait(set, &event, 1, LONG_WAIT_MS), 1);
    CHECK_EQ(event.events & ~(path_is_promoted_rdma() ? EPOLLERR | EPOLLHUP : 0), EPOLLIN);
    end_receive(&remote.end, MESSAGE);
    set_nonblocking(fd, true);
    expect_end_after_kill(fd);
}

CASE(vfork_child_writes_to_a_pipe_that_took_the_number_of_a_socket)
{
    struct pair pair = pair_with_unread();
    int report[2];
    CHECK_OK(pipe2(report, O_NONBLOCK));
    pid_t child = vfork();
    if (child == 0) {
        dup2(report[1], pair.server.fd);
        _exit(write(pair.server.fd, "x", 1) != 1);
    }
    await_success(child);
    CHECK_EQ(read(report[0], &(char){0}, 1), 1);
    finish_fast(&pair);
}

static int nodelay_in_the_kernel(int fd)
{
    __typeof__(&getsockopt) unhooked = dlsym(dlopen("libc.so.6", RTLD_LAZY), "getsockopt");
    int value;
    CHECK_OK(unhooked(fd, IPPROTO_TCP, TCP_NODELAY, &value, &(socklen_t){sizeof value}));
    return value;
}

CASE(small_writes_that_stay_in_the_kernel_keep_nagle)
{
    struct pair pair = pair_fast();
    /* A reader that has slept takes no bytes from the ring until its next call. */
    CHECK_EQ(poll_one(pair.server.fd, POLLIN, SHORT_WAIT_MS), 0);
    for (int write = 0; write < 1000; write++)
        end_send(&pair.client, 4);
    CHECK(path_expected() == PATH_RDMA || !nodelay_in_the_kernel(pair.client.fd));
    pair_warm_up(&pair);
    CHECK(path_expected() != PATH_SHM || nodelay_in_the_kernel(pair.client.fd));
    finish_fast(&pair);
}

static pid_t closers_child;

static void close_fork_and_reply(void *pointer)
{
    struct remote *remote = pointer;
    CHECK_OK(close(remote->end.fd));
    closers_child = IN_CHILD(pause());
    CHECK_OK(kill(remote->process, SIGUSR1));
}

static void reply_when_told_and_await_the_end(struct end *end)
{
    sigset_t told;
    sigemptyset(&told);
    sigaddset(&told, SIGUSR1);
    end_receive(end, UNREAD);
    CHECK_EQ(sigwaitinfo(&told, NULL), SIGUSR1);
    end_send(end, 1);
    expect_end_of_file(end->fd);
}

REGRESSION(child_does_not_inherit_a_socket_that_was_closed_during_a_call)
{
    block_signal(SIGUSR1);
    struct remote remote = remote_start(reply_when_told_and_await_the_end);
    end_receive(&remote.end, UNREAD);
    pthread_t closer = once_asleep(close_fork_and_reply, &remote);
    end_receive(&remote.end, 1);
    join(closer);
    await_success(remote.process);
    CHECK_OK(kill(closers_child, SIGKILL));
    await_killed(closers_child, SIGKILL);
}

static ssize_t send_with_control(struct end *end, int type)
{
    char buffer[MESSAGE], control[CMSG_SPACE(sizeof(int))] = {0};
    struct msghdr header = {
        .msg_iov = &(struct iovec){buffer, sizeof buffer},
        .msg_iovlen = 1,
        .msg_control = control,
        .msg_controllen = sizeof control,
    };
    *CMSG_FIRSTHDR(&header) = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = type};
    stream_fill(&end->out, buffer, sizeof buffer);
    ssize_t sent = sendmsg(end->fd, &header, 0);
    end->out.offset += MAX(sent, 0);
    return sent;
}

REGRESSION(sendmsg_with_control_data_keeps_the_order)
{
    struct pair pair = pair_with_unread();
    /* TCP ignores the first kind of message, and refuses one that it does not know. */
    CHECK_EQ(send_with_control(&pair.client, SCM_RIGHTS), MESSAGE);
    end_send(&pair.client, MESSAGE);
    CHECK_ERRNO(send_with_control(&pair.server, 12345), EINVAL);
    if (path_is_promoted_rdma())
        CHECK(strcmp(path_info(pair.client.fd).reason, "control-data") == 0);
    finish_on_any_path(&pair);
}
