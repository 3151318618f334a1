/* Verified transfers between two processes, which may be on two machines. */
#include <netinet/tcp.h>
#include <sys/epoll.h>

#include "promotion.h"

/* echo HOST PORT CONNECTIONS: serves them all from one epoll set, until they have closed. */
ROLE(echo)
{
    struct address address = address_from(arguments[0], arguments[1]);
    int listener = listen_at(&address), set = CHECK_OK(epoll_create1(0));
    struct epoll_event event = {EPOLLIN, {.fd = listener}};
    CHECK_OK(epoll_ctl(set, EPOLL_CTL_ADD, listener, &event));
    for (int left = atoi(arguments[2]); left > 0;) {
        CHECK_EQ(epoll_wait(set, &event, 1, -1), 1);
        int fd = event.data.fd;
        if (fd == listener) {
            event.data.fd = CHECK_OK(accept(listener, NULL, NULL));
            CHECK_OK(epoll_ctl(set, EPOLL_CTL_ADD, event.data.fd, &event));
            continue;
        }
        char buffer[4 * PIECE];
        ssize_t length = CHECK_OK(read(fd, buffer, sizeof buffer));
        if (length > 0) {
            CHECK_EQ(write(fd, buffer, length), length);
        } else {
            CHECK_OK(close(fd));
            left--;
        }
    }
}

static struct end connect_to_echo(char **arguments)
{
    struct address address = address_from(arguments[0], arguments[1]);
    setlinebuf(stdout);
    int fd = connect_to(&address);
    set_class(fd);
    return (struct end){.fd = fd};
}

static bool is_on_rdma(const struct end *end)
{
    return path_info(end->fd).path == PATH_RDMA;
}

/* Leaves two such pieces on their way, so that a change of path always finds bytes in flight. */
static void push(struct end *end, size_t length)
{
    end_send(end, length);
    if (end->out.offset - end->in.offset > 2 * length)
        end_receive(end, end->out.offset - end->in.offset - 2 * length);
}

static void finish(struct end *end)
{
    char byte;
    CHECK_OK(shutdown(end->fd, SHUT_WR));
    end_receive(end, end->out.offset - end->in.offset);
    CHECK_EQ(read(end->fd, &byte, 1), 0);
    printf("verified %llu bytes\n", (unsigned long long)end->in.offset);
}

/* flap HOST PORT CYCLES MIB: is promoted and demoted so many times during a transfer. */
ROLE(flap)
{
    struct end end = connect_to_echo(arguments);
    uint64_t cycles = atoi(arguments[2]), total = (uint64_t)atoi(arguments[3]) << 20;
    for (uint64_t cycle = 1; cycle <= cycles; cycle++) {
        for (uint64_t before = path_fast_sent(end.fd); path_fast_sent(end.fd) == before;)
            push(&end, 1024);
        while (end.out.offset < total * cycle / cycles)
            push(&end, PIECE);
        CHECK(is_on_rdma(&end));
        fork_briefly();
        CHECK(!is_on_rdma(&end));
    }
    finish(&end);
}

/* steady HOST PORT: transfers until SIGUSR1, forks at SIGUSR2, takes TEST_NEXT_CLASS at SIGHUP,
 * rests from one SIGALRM to the next, and prints the path now and then. With TEST_ONE_WAY its peer
 * is a sink. */
ROLE(steady)
{
    /* A handler would cut a blocked write short. */
    sigset_t cue;
    sigemptyset(&cue);
    sigaddset(&cue, SIGUSR1);
    sigaddset(&cue, SIGUSR2);
    sigaddset(&cue, SIGHUP);
    sigaddset(&cue, SIGALRM);
    CHECK_OK(sigprocmask(SIG_BLOCK, &cue, NULL));
    struct end end = connect_to_echo(arguments);
    unsigned patience = setting_number("TEST_USER_TIMEOUT_MS", 0);
    CHECK_OK(setsockopt(end.fd, IPPROTO_TCP, TCP_USER_TIMEOUT, &patience, sizeof patience));
    /* Without keepalives, a reader that has sent nothing never learns of a dead peer. */
    CHECK_OK(setsockopt(end.fd, IPPROTO_TCP, TCP_KEEPIDLE, &(int){1}, sizeof(int)));
    CHECK_OK(setsockopt(end.fd, IPPROTO_TCP, TCP_KEEPINTVL, &(int){1}, sizeof(int)));
    CHECK_OK(setsockopt(end.fd, SOL_SOCKET, SO_KEEPALIVE, &(int){patience != 0}, sizeof(int)));
    bool is_one_way = setting_number("TEST_ONE_WAY", 0);
    for (int piece = 0;; piece++) {
        int number = sigtimedwait(&cue, NULL, &(struct timespec){0});
        if (number == SIGUSR1)
            break;
        if (number == SIGUSR2) {
            fork_briefly();
            puts("forked");
        }
        if (number == SIGHUP) {
            int class = setting_number("TEST_NEXT_CLASS", 0);
            CHECK_OK(setsockopt(end.fd, IPPROTO_IP, IP_TOS, &class, sizeof class));
            puts("changed");
        }
        if (number == SIGALRM) {
            end_receive(&end, end.out.offset - end.in.offset);
            puts("resting");
            CHECK_EQ(sigwaitinfo(&cue, NULL), SIGALRM);
        }
        push(&end, setting_number("TEST_PIECE", PIECE));
        if (is_one_way)
            end.in.offset = end.out.offset;
        struct path_info info = path_info(end.fd);
        if (piece % 8 == 0)
            printf("path %u reason=%s\n", info.path, info.reason);
    }
    finish(&end);
}

/* crowd HOST PORT CONNECTIONS ROUNDS LEAST: keeps all busy until LEAST of them are on RDMA. */
ROLE(crowd)
{
    int count = atoi(arguments[2]), rounds = atoi(arguments[3]), promoted = 0;
    struct end *ends = calloc(count, sizeof *ends);
    CHECK(ends);
    for (int i = 0; i < count; i++) {
        ends[i] = connect_to_echo(arguments);
        ends[i].out.key = ends[i].in.key = i;
    }
    for (int round = 0; round < rounds || promoted < atoi(arguments[4]); round++) {
        promoted = 0;
        for (int i = 0; i < count; i++)
            end_send(&ends[i], PING);
        for (int i = 0; i < count; i++) {
            end_receive(&ends[i], PING);
            promoted += is_on_rdma(&ends[i]);
        }
    }
    printf("%d on RDMA, %ld KiB pinned\n", promoted, pinned_kib());
    free(ends);
}

/* Sends and receives whatever the socket allows, so that both directions are saturated. */
static void pump(struct end *end)
{
    static char bytes[8 * PIECE];
    struct pollfd ready = {end->fd, POLLIN | POLLOUT, 0};
    CHECK_EQ(poll(&ready, 1, -1), 1);
    if (ready.revents & POLLIN)
        stream_consume(&end->in, bytes, CHECK_OK(recv(end->fd, bytes, sizeof bytes, 0)));
    if (ready.revents & POLLOUT) {
        stream_fill(&end->out, bytes, sizeof bytes);
        ssize_t count = send(end->fd, bytes, sizeof bytes, MSG_DONTWAIT);
        CHECK(count > 0 || errno == EAGAIN);
        end->out.offset += count > 0 ? count : 0;
    }
}

/* grow HOST PORT: on a long path, the window grows, survives a recall, and shrinks when idle. */
ROLE(grow)
{
    enum { FIRST_KIB = 256, GROWN_KIB = 1200 };
    struct end end = connect_to_echo(arguments);
    for (int round = 0; round < 2; round++) {
        while (pinned_kib() < GROWN_KIB)
            pump(&end);
        for (uint64_t before = path_fast_received(end.fd); path_fast_received(end.fd) < before + (4 << 20);)
            pump(&end);
        printf("%ld KiB pinned\n", pinned_kib());
        if (round == 1)
            fork_briefly();
        end_receive(&end, end.out.offset - end.in.offset);
        while (pinned_kib() > FIRST_KIB)
            usleep(100000);
    }
    finish(&end);
}

/* sink HOST PORT: verifies what one client sends. */
ROLE(sink)
{
    static char bytes[8 * PIECE];
    struct address address = address_from(arguments[0], arguments[1]);
    struct end end = {.fd = CHECK_OK(accept(listen_at(&address), NULL, NULL))};
    for (ssize_t count; (count = CHECK_OK(read(end.fd, bytes, sizeof bytes))) > 0;)
        stream_consume(&end.in, bytes, count);
    printf("verified %llu bytes\n", (unsigned long long)end.in.offset);
}

/* outrun HOST PORT: sends to a sink until the connection has gone back to TCP for speed. */
ROLE(outrun)
{
    struct end end = connect_to_echo(arguments);
    while (strcmp(path_info(end.fd).reason, "tcp-faster") != 0)
        end_send(&end, 4 * PIECE);
    CHECK_GT(path_fast_sent(end.fd), 0);
    printf("sent %llu bytes\n", (unsigned long long)end.out.offset);
}
