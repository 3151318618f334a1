/* Other users, other network namespaces, and NAT. Each namespace is the case's own. */
#include <arpa/inet.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "common.h"

enum { CLIENT_PORT = 7000, PUBLIC_PORT = 7001, SERVER_PORT = 7002, CLIENT_USER = 54321, SERVER_USER };

ROOT_CASE(different_users_are_accelerated)
{
    struct address address;
    int listener = listener_open(&address);
    pid_t child = CHECK_OK(fork());
    CHECK_OK(setuid(child == 0 ? CLIENT_USER : SERVER_USER));
    int fd = child == 0 ? connect_to(&address) : CHECK_OK(accept(listener, NULL, NULL));
    struct end end = {.fd = fd};
    if (child == 0) {
        while (CHECK_OK(recv(fd, &(char){0}, 1, MSG_PEEK)) > 0) {
            end_receive(&end, PING);
            end_send(&end, PING);
        }
        exit(EXIT_SUCCESS);
    }
    do {
        end_send(&end, PING);
        end_receive(&end, PING);
    } while (path_expected() != PATH_TCP && path_fast_sent(fd) + path_fast_received(fd) == 0);
    CHECK_PATH(fd);
    CHECK_OK(close(fd));
    await_success(child);
}

static void enter_new_network(void)
{
    CHECK_OK(unshare(CLONE_NEWNET));
    CHECK_EQ(system("ip link set lo up"), 0);
}

static struct sockaddr_in loopback(int port)
{
    return (struct sockaddr_in){AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {0}};
}

static int bound_to(int port)
{
    struct sockaddr_in address = loopback(port);
    int fd = CHECK_OK(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
    CHECK_OK(setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)));
    CHECK_OK(bind(fd, (struct sockaddr *)&address, sizeof address));
    return fd;
}

static struct pair pair_between_fixed_ports(int dialled_port)
{
    int listener = bound_to(SERVER_PORT), client = bound_to(CLIENT_PORT);
    struct sockaddr_in address = loopback(dialled_port);
    CHECK_OK(listen(listener, 1));
    CHECK_OK(connect(client, (struct sockaddr *)&address, sizeof address));
    struct pair pair = pair_of(client, CHECK_OK(accept4(listener, NULL, NULL, SOCK_CLOEXEC)));
    CHECK_OK(close(listener));
    return pair;
}

/* With equal byte counts, the library can tell the two connections apart only by address. */
static void chatter_in_step(struct pair *first, struct pair *second)
{
    for (int round = 0; round < BUSY_ROUNDS; round++) {
        chatter(first, 1);
        chatter(second, 1);
    }
}

/* Gets busy without moving a byte, and so is first at the rendezvous. */
static void hurry(int fd)
{
    for (int call = 0; call < BUSY_ROUNDS; call++)
        CHECK_ERRNO(recv(fd, &(char){0}, 1, MSG_DONTWAIT), EAGAIN);
}

ROOT_CASE(equal_addresses_in_two_namespaces)
{
    enter_new_network();
    struct pair there = pair_between_fixed_ports(SERVER_PORT);
    enter_new_network();
    struct pair here = pair_between_fixed_ports(SERVER_PORT);
    hurry(there.client.fd);
    hurry(here.server.fd);
    chatter_in_step(&there, &here);
    CHECK_REASON(there.client.fd, "peer-not-local");
    CHECK_REASON(there.server.fd, "peer-not-local");
    pair_warm_up(&here);
}

/* The first connection's server sees the very addresses that the second one's client has. */
ROOT_CASE(redirected_connection_beside_its_mirror_image)
{
    enter_new_network();
    CHECK_EQ(system("nft 'table ip nat { chain output { type nat hook output priority -100; "
                    "tcp dport 7001 redirect to :7002; }; }'"),
             0);
    struct pair redirected = pair_between_fixed_ports(PUBLIC_PORT);
    struct pair mirror = pair_between_fixed_ports(SERVER_PORT);
    hurry(redirected.server.fd);
    hurry(mirror.client.fd);
    chatter_in_step(&redirected, &mirror);
    pair_warm_up(&redirected);
    pair_warm_up(&mirror);

    /* Connection tracking alone is no obstacle. */
    pair_fast();
}

/* Each client reaches the server from the other's port. */
ROOT_CASE(source_nat_that_swaps_two_connections)
{
    enter_new_network();
    CHECK_EQ(system("nft 'table ip nat { chain out { type nat hook postrouting priority 100; "
                    "tcp sport 7000 snat to 127.0.0.1:7001; tcp sport 7001 snat to 127.0.0.1:7000; }; }'"),
             0);
    int listener = bound_to(SERVER_PORT);
    CHECK_OK(listen(listener, 2));
    struct sockaddr_in address = loopback(SERVER_PORT);
    struct pair pairs[2];
    for (int i = 0; i < 2; i++) {
        int client = bound_to(CLIENT_PORT + i);
        CHECK_OK(connect(client, (struct sockaddr *)&address, sizeof address));
        pairs[i] = pair_of(client, CHECK_OK(accept4(listener, NULL, NULL, SOCK_CLOEXEC)));
    }
    /* These two have each other's addresses, and cannot probe before they write. */
    hurry(pairs[0].client.fd);
    hurry(pairs[1].server.fd);
    hurry(pairs[0].client.fd);
    chatter_in_step(&pairs[0], &pairs[1]);
    pair_warm_up(&pairs[0]);
    pair_warm_up(&pairs[1]);
}

/* An end that only reads takes the word of one that has probed. */
ROOT_CASE(one_way_stream_under_connection_tracking)
{
    enter_new_network();
    CHECK_EQ(system("nft 'table ip f { chain out { type filter hook output priority 0; ct state new accept; }; }'"), 0);
    struct pair pair = pair_connect();
    while (path_fast_sent(pair.client.fd) == 0) {
        end_send(&pair.client, PING);
        end_receive(&pair.server, PING);
    }
}

static void drop_data(bool is_on)
{
    CHECK_EQ(system(is_on ? "nft 'table ip f { chain in { type filter hook input priority 0; "
                            "tcp flags & psh != 0 drop; }; }'"
                          : "nft delete table ip f"),
             0);
}

static unsigned retransmissions(int fd)
{
    struct tcp_info info;
    CHECK_OK(getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}));
    return info.tcpi_total_retrans;
}

/* The first send is a probe, and each retransmission of it puts another frame on the error queue. */
ROOT_CASE(retransmitted_probe_stays_hidden)
{
    enter_new_network();
    CHECK_EQ(system("ip address add 192.0.2.1/32 dev lo && "
                    "nft 'table ip t { chain out { type filter hook output priority 0; ct state new accept; }; }'"),
             0);
    CHECK_OK(setenv("TEST_ADDRESS", "192.0.2.1", 1));
    enum { POLL, SELECT, EPOLL, ONE_SHOT, ERROR_QUEUE, WAYS };
    struct pair pairs[WAYS];
    for (int way = 0; way < WAYS; way++) {
        pairs[way] = pair_connect();
        CHECK(fcntl(pairs[way].client.fd, F_SETFD, FD_CLOEXEC) == 0 && fcntl(pairs[way].server.fd, F_SETFD, FD_CLOEXEC) == 0);
    }
    drop_data(true);
    for (int way = 0; way < WAYS; way++)
        end_send(&pairs[way].client, PING);
    drop_data(false);
    for (int way = 0; way < WAYS; way++) {
        int fd = pairs[way].client.fd, set = CHECK_OK(epoll_create1(0));
        end_receive(&pairs[way].server, PING);
        CHECK_GT(retransmissions(fd), 0);
        CHECK_EQ(unseen_poll(fd, 0, 0), POLLERR);
        struct epoll_event event = {EPOLLIN | (way == ONE_SHOT ? EPOLLONESHOT : 0), {.fd = fd}};
        fd_set readable;
        FD_ZERO(&readable);
        FD_SET(fd, &readable);
        if (way == POLL)
            CHECK_EQ(poll(&(struct pollfd){fd, POLLIN, 0}, 1, 10), 0);
        else if (way == SELECT)
            CHECK_EQ(select(fd + 1, &readable, NULL, NULL, &(struct timeval){0, 10000}), 0);
        else if (way == ERROR_QUEUE)
            CHECK_ERRNO(recv(fd, &(char){0}, 1, MSG_ERRQUEUE), EAGAIN);
        CHECK_OK(epoll_ctl(set, EPOLL_CTL_ADD, fd, &event));
        CHECK_EQ(epoll_wait(set, &event, 1, 10), 0);
        end_send(&pairs[way].server, PING);
        CHECK_EQ(epoll_wait(set, &event, 1, -1), 1);
        CHECK_EQ(event.events, EPOLLIN);
    }
}

static void *expect_only_input(void *argument)
{
    struct pollfd entry = {*(int *)argument, POLLIN, 0};
    struct epoll_event event = {.events = EPOLLIN};
    if (entry.fd / 2 % 2) {
        CHECK_EQ(poll(&entry, 1, -1), 1);
        CHECK_EQ(entry.revents, POLLIN);
    } else {
        int set = CHECK_OK(epoll_create1(0));
        CHECK_OK(epoll_ctl(set, EPOLL_CTL_ADD, entry.fd, &event));
        CHECK_EQ(epoll_wait(set, &event, 1, -1), 1);
        CHECK_EQ(event.events, EPOLLIN);
        CHECK_OK(close(set));
    }
    return NULL;
}

ROOT_CASE(probe_stays_hidden_from_a_waiting_thread)
{
    enter_new_network();
    CHECK_EQ(system("ip address add 192.0.2.1/32 dev lo && "
                    "nft 'table ip t { chain out { type filter hook output priority 0; ct state new accept; }; }'"),
             0);
    CHECK_OK(setenv("TEST_ADDRESS", "192.0.2.1", 1));
    for (int round = 0; round < 30; round++) {
        struct pair pair = pair_connect();
        pthread_t waiter;
        CHECK_EQ(pthread_create(&waiter, NULL, expect_only_input, &pair.client.fd), 0);
        usleep(round * 100);
        end_send(&pair.client, PING);
        end_receive(&pair.server, PING);
        end_send(&pair.server, PING);
        CHECK_EQ(pthread_join(waiter, NULL), 0);
    }
}

/* The kernel's count of bytes sent includes each try that the host itself has dropped. */
ROOT_CASE(segments_that_the_host_dropped_do_not_count)
{
    enter_new_network();
    CHECK_EQ(system("nft 'table ip f { chain output { type filter hook output priority 0; "
                    "tcp flags & psh != 0 limit rate 1/hour burst 2 packets drop; }; }'"),
             0);
    struct pair pair = pair_connect();
    end_send(&pair.client, 1);
    end_receive(&pair.server, 1);
    pair_warm_up(&pair);
}

static void *stream_for_ever(void *end)
{
    for (;;)
        end_send(end, PING);
    return NULL;
}

/* Whether a byte arrives within a second. */
static bool still_flows(struct end *end)
{
    char bytes[4096];
    if (!poll(&(struct pollfd){end->fd, POLLIN, 0}, 1, 1000))
        return false;
    stream_consume(&end->in, bytes, CHECK_OK(read(end->fd, bytes, sizeof bytes)));
    return true;
}

/* It would otherwise run into the limit on hangs. */
ROOT_CASE(later_firewall_rule_stops_a_busy_connection)
{
    enter_new_network();
    CHECK_EQ(setvbuf(stdout, NULL, _IONBF, 0), 0);
    for (int is_one_way = 0; is_one_way < 2; is_one_way++) {
        static struct pair pair;
        pair = pair_fast();
        /* Or the connection would leave the lane because nft inherits it. */
        CHECK(fcntl(pair.client.fd, F_SETFD, FD_CLOEXEC) == 0 && fcntl(pair.server.fd, F_SETFD, FD_CLOEXEC) == 0);
        if (is_one_way)
            CHECK_EQ(pthread_create(&(pthread_t){0}, NULL, stream_for_ever, &pair.client), 0);
        CHECK_EQ(system("nft 'table ip f { chain input { type filter hook input priority 0; "
                        "ip protocol tcp drop; }; }'"),
                 0);
        int64_t start = now_ms(), last_byte;
        uint64_t before = path_fast_received(pair.server.fd);
        do {
            last_byte = now_ms();
            if (!is_one_way)
                end_send(&pair.client, PING);
        } while (still_flows(&pair.server));
        printf("stopped after %lld ms, and %llu more bytes on the lane\n", (long long)(last_byte - start),
               (unsigned long long)(path_fast_received(pair.server.fd) - before));
        CHECK_PATH(pair.server.fd);
        CHECK_EQ(system("nft delete table ip f"), 0);
        CHECK(poll(&(struct pollfd){pair.server.fd, POLLIN, 0}, 1, -1) && still_flows(&pair.server));
    }
}
