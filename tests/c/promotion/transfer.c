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

/* Leaves two pieces on their way, so that a change of path always finds bytes in flight. */
static void push(struct end *end, size_t length)
{
    end_send(end, length);
    if (end->out.offset - end->in.offset > 2 * PIECE)
        end_receive(end, end->out.offset - end->in.offset - 2 * PIECE);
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

/* steady HOST PORT: transfers until SIGUSR1, forks at SIGUSR2, and prints the path now and then. */
ROLE(steady)
{
    /* A handler would cut a blocked write short. */
    sigset_t cue;
    sigemptyset(&cue);
    sigaddset(&cue, SIGUSR1);
    sigaddset(&cue, SIGUSR2);
    CHECK_OK(sigprocmask(SIG_BLOCK, &cue, NULL));
    struct end end = connect_to_echo(arguments);
    unsigned patience = setting_number("TEST_USER_TIMEOUT_MS", 0);
    CHECK_OK(setsockopt(end.fd, IPPROTO_TCP, TCP_USER_TIMEOUT, &patience, sizeof patience));
    /* Without keepalives, a reader that has sent nothing never learns of a dead peer. */
    CHECK_OK(setsockopt(end.fd, IPPROTO_TCP, TCP_KEEPIDLE, &(int){1}, sizeof(int)));
    CHECK_OK(setsockopt(end.fd, IPPROTO_TCP, TCP_KEEPINTVL, &(int){1}, sizeof(int)));
    CHECK_OK(setsockopt(end.fd, SOL_SOCKET, SO_KEEPALIVE, &(int){patience != 0}, sizeof(int)));
    for (int piece = 0;; piece++) {
        int number = sigtimedwait(&cue, NULL, &(struct timespec){0});
        if (number == SIGUSR1)
            break;
        if (number == SIGUSR2) {
            fork_briefly();
            puts("forked");
        }
        push(&end, setting_number("TEST_PIECE", PIECE));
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
