/* Two ends of a verified transfer, which report how each connection ends and then go on. */
#include <arpa/inet.h>
#include <signal.h>

#include "fabric.h"

enum { PIECE = 16 * KIB };

static struct address address_of(const char *host, const char *port)
{
    struct address address = {.length = sizeof(struct sockaddr_in)};
    struct sockaddr_in *inet = (void *)&address.storage;
    *inet = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(atoi(port))};
    CHECK_EQ(inet_pton(AF_INET, host, &inet->sin_addr), 1);
    return address;
}

/* Soft-RoCE never gives up on a silent peer by itself. */
static void set_patience(int fd, const char *seconds)
{
    set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, 1);
    set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, 1);
    set_option(fd, IPPROTO_TCP, TCP_KEEPCNT, atoi(seconds));
    set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
}

static void report_end(int fd, ssize_t last)
{
    printf("ended %s\n", last < 0 ? strerrorname_np(errno) : "cleanly");
    CHECK_OK(close(fd));
}

/* mirror PORT: echoes on one connection after another, at any address. */
ROLE(mirror)
{
    struct address address = address_of("0.0.0.0", arguments[0]);
    int listener = test_socket(0);
    CHECK_OK(bind(listener, SOCKADDR(&address), address.length));
    CHECK_OK(listen(listener, 1));
    setlinebuf(stdout);
    puts("listening");
    for (;;) {
        int fd = CHECK_OK(accept(listener, NULL, NULL));
        char bytes[PIECE];
        ssize_t last;
        while ((last = read(fd, bytes, sizeof bytes)) > 0 &&
               (last = send(fd, bytes, last, MSG_NOSIGNAL)) > 0)
            continue;
        report_end(fd, last);
    }
}

static ssize_t echo_piece(struct end *end)
{
    char bytes[PIECE];
    stream_fill(&end->out, bytes, sizeof bytes);
    ssize_t last = send(end->fd, bytes, sizeof bytes, MSG_NOSIGNAL);
    for (end->out.offset += last > 0 ? last : 0; last > 0 && end->in.offset < end->out.offset;) {
        CHECK_NE(last = read(end->fd, bytes, sizeof bytes), 0);
        stream_consume(&end->in, bytes, last > 0 ? last : 0);
    }
    return last;
}

/* driver HOST PORT PATIENCE: SIGUSR1 starts a transfer, and ends one that has not failed. */
ROLE(driver)
{
    struct address address = address_of(arguments[0], arguments[1]);
    sigset_t cue;
    sigemptyset(&cue);
    sigaddset(&cue, SIGUSR1);
    CHECK_OK(sigprocmask(SIG_BLOCK, &cue, NULL));
    setlinebuf(stdout);
    puts("ready");
    while (sigwaitinfo(&cue, NULL)) {
        struct end end = {.fd = connect_to(&address)};
        set_patience(end.fd, arguments[2]);
        ssize_t last = 1;
        for (int piece = 1; last > 0 && sigtimedwait(&cue, NULL, &(struct timespec){0}) < 0;
             piece++) {
            last = echo_piece(&end);
            if (last > 0 && piece % 32 == 0)
                puts(path_fast_received(end.fd) == end.in.offset ? "on rdma" : "on tcp");
        }
        report_end(end.fd, last);
    }
}

/* TEST_SILENT_ADDRESS is a neighbour that never answers. */
TAGGED_CASE(a_silent_host_holds_up_no_other_connect, "on-request")
{
    struct address silent = address_of(getenv("TEST_SILENT_ADDRESS"), "7471");
    int fd = test_socket(SOCK_NONBLOCK);
    CHECK_ERRNO(connect(fd, SOCKADDR(&silent), silent.length), EINPROGRESS);
    struct tcp_info kernel = {0};
    while (kernel.tcpi_state != TCP_SYN_SENT) {
        CHECK_EQ(poll(&(struct pollfd){fd, POLLOUT, 0}, 1, 100), 0);
        CHECK_OK(getsockopt(fd, IPPROTO_TCP, TCP_INFO, &kernel, &(socklen_t){sizeof kernel}));
    }
    struct address address = address_of(getenv("TEST_ADDRESS"), getenv("TEST_PORT"));
    int listener = test_socket(0);
    CHECK_OK(bind(listener, SOCKADDR(&address), address.length));
    CHECK_OK(listen(listener, 1));
    int client = connect_to(&address);
    struct pair pair = pair_of(client, CHECK_OK(accept(listener, NULL, NULL)));
    pair_warm_up(&pair);
}
