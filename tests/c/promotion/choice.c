/* Which connections are promoted, what they cost, and why the others are not. */
#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "promotion.h"
#include "support/unseen.h"

CASE(ipv4_client_of_an_ipv6_listener_is_promoted)
{
    struct sockaddr_in6 any = {.sin6_family = AF_INET6};
    int listener = CHECK_OK(socket(AF_INET6, SOCK_STREAM, 0));
    CHECK_OK(listen(listener, 1));
    CHECK_OK(getsockname(listener, (struct sockaddr *)&any, &(socklen_t){sizeof any}));
    struct address address = test_address();
    ((struct sockaddr_in *)&address.storage)->sin_port = any.sin6_port;
    int client = connect_to(&address);
    struct pair pair = pair_of(client, CHECK_OK(accept(listener, NULL, NULL)));
    pair_warm_up(&pair);
}

static void warm_up_together(struct pair *pairs, size_t count)
{
    for (size_t promoted = 0; promoted < count;) {
        promoted = 0;
        for (size_t i = 0; i < count; i++) {
            round_trip(&pairs[i]);
            promoted += path_fast_received(pairs[i].client.fd) > 0;
        }
    }
    for (size_t i = 0; i < count; i++)
        CHECK_PATH(pairs[i].client.fd);
}

CASE(connections_from_one_client_port_are_all_promoted)
{
    struct pair pairs[4];
    struct address source = test_address();
    for (size_t i = 0; i < sizeof pairs / sizeof *pairs; i++) {
        struct address server;
        int listener = listener_open(&server), client = test_socket(0);
        CHECK_OK(setsockopt(client, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)));
        CHECK_OK(bind(client, SOCKADDR(&source), source.length));
        CHECK_OK(getsockname(client, SOCKADDR(&source), &source.length));
        CHECK_OK(connect(client, SOCKADDR(&server), server.length));
        pairs[i] = pair_of(client, CHECK_OK(accept(listener, NULL, NULL)));
    }
    warm_up_together(pairs, sizeof pairs / sizeof *pairs);
}

/* devices ADDRESS ADDRESS: one process has a connection on each of two devices. */
ROLE(devices)
{
    struct pair pairs[2];
    for (int i = 0; i < 2; i++) {
        CHECK_OK(setenv("TEST_ADDRESS", arguments[i], true));
        pairs[i] = pair_connect();
    }
    warm_up_together(pairs, 2);
}

/* late_device ADDRESS: that address gets its device while a connection is on another one. */
ROLE(late_device)
{
    struct pair pairs[2] = {pair_fast()};
    CHECK_OK(puts("promoted"));
    CHECK_OK(fflush(stdout));
    while (access("device-is-there", F_OK) < 0)
        round_trip(&pairs[0]);
    CHECK_OK(setenv("TEST_ADDRESS", arguments[0], true));
    pairs[1] = pair_connect();
    int next = CHECK_OK(dup(STDERR_FILENO));
    CHECK_OK(close(next));
    while (path_fast_received(pairs[1].client.fd) == 0) {
        round_trip(&pairs[1]);
        CHECK_EQ(dup(STDERR_FILENO), next);
        CHECK_OK(close(next));
    }
    warm_up_together(pairs, 2);
}

CASE(cold_connection_pins_nothing_and_a_promoted_one_little)
{
    struct pair pair = pair_connect();
    for (int round = 0; round < 10; round++)
        round_trip(&pair);
    CHECK_EQ(pinned_kib(), 0);
    pair_warm_up(&pair);
    CHECK_GT(pinned_kib(), 0);
    CHECK_LE(pinned_kib(), 2 * 256);
}

CASE(low_memlock_keeps_a_connection_on_tcp_until_it_is_raised)
{
    struct rlimit limit;
    CHECK_OK(getrlimit(RLIMIT_MEMLOCK, &limit));
    /* Root may lock any amount. */
    CHECK_OK(setuid(65534));
    CHECK_OK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){64 * 1024, limit.rlim_max}));
    struct pair pair = pair_connect();
    expect_reason(&pair, pair.client.fd, "memlock");
    expect_reason(&pair, pair.server.fd, "memlock");
    CHECK_OK(setrlimit(RLIMIT_MEMLOCK, &limit));
    pair_warm_up(&pair);
}

CASE(connection_returns_to_rdma_after_a_subprocess)
{
    struct pair pair = pair_fast();
    int set = CHECK_OK(epoll_create1(0));
    CHECK_OK(epoll_ctl(set, EPOLL_CTL_ADD, pair.server.fd, &(struct epoll_event){EPOLLIN, {0}}));
    for (int round = 0; round < 2; round++) {
        pair_leave_unread(&pair, 100);
        uint64_t before = path_fast_sent(pair.client.fd);
        CHECK_EQ(system("true"), 0);
        CHECK_GE(path_fast_sent(pair.client.fd), before);
        CHECK_EQ(epoll_wait(set, &(struct epoll_event){0}, 1, -1), 1);
        pair_warm_up(&pair);
        CHECK_EQ(epoll_wait(set, &(struct epoll_event){0}, 1, 0), 0);
    }
}

/* A later link could not know of the shutdown, and its proof would reach the program. */
CASE(subprocess_after_a_shutdown_of_reading_keeps_the_connection_on_tcp)
{
    struct pair pair = pair_fast();
    CHECK_OK(shutdown(pair.server.fd, SHUT_RD));
    CHECK_EQ(system("true"), 0);
    for (int round = 0; round < 1000; round++) {
        end_send(&pair.server, PING);
        end_receive(&pair.client, PING);
        CHECK_EQ(recv(pair.server.fd, &(char){0}, 1, MSG_DONTWAIT), 0);
    }
    CHECK_EQ(path_info(pair.server.fd).path, PATH_TCP);
    CHECK_EQ(strcmp(path_info(pair.server.fd).reason, "exec"), 0);
}

/* The write that engages a link is still the kernel's. Like nginx, this writer takes a short one for a full socket. */
CASE(edge_triggered_writer_hears_of_room_when_a_link_begins)
{
    static char bytes[512 * 1024];
    struct pair pair = pair_fast();
    int set = CHECK_OK(epoll_create1(0)), fd = pair.client.fd;
    CHECK_OK(setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &(int){16 * 1024}, sizeof(int)));
    CHECK_OK(epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLOUT | EPOLLET, {0}}));
    CHECK_EQ(epoll_wait(set, &(struct epoll_event){0}, 1, -1), 1);
    fork_briefly();
    for (uint64_t before = path_fast_sent(fd); path_fast_sent(fd) == before;) {
        ssize_t count = CHECK_OK(send(fd, bytes, sizeof bytes, MSG_DONTWAIT));
        CHECK_EQ(recv(pair.server.fd, bytes, count, MSG_WAITALL), count);
        /* The room comes before the wait. */
        for (int queued = 1; queued != 0;)
            CHECK_OK(unseen_call(SYS_ioctl, fd, TIOCOUTQ, (long)&queued, 0));
        if (count < (ssize_t)sizeof bytes)
            CHECK_EQ(epoll_wait(set, &(struct epoll_event){0}, 1, 20000), 1);
    }
}

CASE(polled_epoll_set_keeps_its_sockets_on_tcp)
{
    struct pair pair = pair_connect();
    int set = CHECK_OK(epoll_create1(0));
    CHECK_OK(epoll_ctl(set, EPOLL_CTL_ADD, pair.server.fd, &(struct epoll_event){EPOLLIN, {0}}));
    CHECK_EQ(poll(&(struct pollfd){set, POLLIN, 0}, 1, 0), 0);
    expect_reason(&pair, pair.server.fd, "unseen-wait");
}

/* Only the kernel knows what to make of a file that cannot be read at an offset. */
CASE(sending_a_special_file_returns_to_tcp)
{
    struct pair pair = pair_fast();
    CHECK_ERRNO(sendfile(pair.client.fd, CHECK_OK(open("/proc/self/mem", O_RDONLY)), NULL, 1), EINVAL);
    expect_reason(&pair, pair.client.fd, "special-file");
}

CASE(links_give_their_descriptors_to_the_program)
{
    enum { PAIRS = 3, DESCRIPTORS_OF_A_LINK = 2 };
    CHECK_OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){256, 256}));
    struct pair pairs[PAIRS];
    for (int i = 0; i < PAIRS; i++)
        pairs[i] = pair_connect();
    warm_up_together(pairs, PAIRS);
    while (syscall(SYS_memfd_create, "filler", 0) >= 0)
        continue;
    int gained = 0;
    while (open("/dev/null", O_RDONLY) >= 0)
        gained++;
    CHECK_EQ(errno, EMFILE);
    /* Both ends are in this process, and the end that sees the close may already have freed one. */
    CHECK_GE(gained, 2 * PAIRS * DESCRIPTORS_OF_A_LINK - PAIRS);
    for (int i = 0; i < PAIRS; i++)
        expect_reason(&pairs[i], pairs[i].client.fd, "no-resources");
}

/* The connection manager refuses every command on a channel that was opened under other ids. */
CASE(connections_outlive_a_change_of_user)
{
    struct pair pair = pair_fast();
    pair_leave_unread(&pair, PING);
    CHECK_OK(setgid(65534));
    CHECK_OK(setuid(65534));
    pair_warm_up(&pair);
    struct pair later = pair_fast();
    fork_briefly();
    pair_warm_up(&pair);
    pair_warm_up(&later);
}

static struct pair handlers_pair;

static void keep_busy_in_a_handler(int signal)
{
    (void)signal;
    keep_busy(&handlers_pair);
}

/* The handler may have interrupted malloc, which a new thread or library needs. */
CASE(signal_handler_starts_no_attempt)
{
    struct stat tasks;
    handlers_pair = pair_connect();
    signal(SIGUSR1, keep_busy_in_a_handler);
    raise(SIGUSR1);
    CHECK_OK(stat("/proc/self/task", &tasks));
    CHECK_EQ(tasks.st_nlink - 2, 1);
    CHECK_EQ(pinned_kib(), 0);
    pair_warm_up(&handlers_pair);
}
