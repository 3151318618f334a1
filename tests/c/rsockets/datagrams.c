/* Datagram rsockets. With TEST_PATH=rdma they must use their queue pairs, and otherwise UDP. */
#include <pthread.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/mman.h>

#include "rsockets.h"

struct peer {
    int fd;
    struct address address;
};

static struct peer bound_peer(void)
{
    int fd = CHECK_OK(rsocket(test_address().storage.ss_family, SOCK_DGRAM, 0));
    return (struct peer){fd, bind_anywhere(fd)};
}

static ssize_t send_to(struct peer *from, struct peer *to, const void *bytes, size_t length)
{
    return rsendto(from->fd, bytes, length, 0, SOCKADDR(&to->address), to->address.length);
}

static void pass(struct peer *from, struct peer *to, size_t length)
{
    char sent[2048], received[2048];
    struct address source = {.length = sizeof source.storage};
    for (size_t index = 0; index < length; index++)
        sent[index] = (char)(index + length);
    CHECK_EQ(send_to(from, to, sent, length), length);
    CHECK_EQ(rrecvfrom(to->fd, received, sizeof received, 0, SOCKADDR(&source), &source.length),
             length);
    CHECK(!memcmp(sent, received, length));
    CHECK_EQ(source.length, from->address.length);
    CHECK(!memcmp(&source.storage, &from->address.storage, source.length));
}

/* Until a datagram has taken the expected path each way. */
static void acquaint(struct peer *a, struct peer *b)
{
    uint64_t a_before = path_info(a->fd).rdma_received, b_before = path_info(b->fd).rdma_received;
    do {
        pass(a, b, 10);
        pass(b, a, 10);
    } while (path_expected() == PATH_RDMA && (path_info(a->fd).rdma_received == a_before ||
                                              path_info(b->fd).rdma_received == b_before));
    CHECK_PATH(a->fd);
}

TAGGED_CASE(datagrams_keep_their_bounds_and_name_their_source, "tcp datagram")
{
    struct peer a = bound_peer(), b = bound_peer();
    size_t most = a.address.storage.ss_family == AF_INET ? 2032 : 2020;
    char bytes[4096] = "abcdef";
    CHECK_ERRNO(send_to(&a, &b, bytes, most + 1), EMSGSIZE);
    CHECK_ERRNO(rsend(a.fd, bytes, 1, 0), EDESTADDRREQ);
    CHECK_ERRNO(rrecv(a.fd, bytes, 1, MSG_DONTWAIT), EAGAIN);
    pass(&a, &b, most);
    acquaint(&a, &b);
    for (size_t length = 0; length <= most; length += length < 4 ? 1 : 13)
        pass(&a, &b, length);
    CHECK_ERRNO(send_to(&a, &b, bytes, most + 1), EMSGSIZE);

    int next;
    struct iovec part = {bytes + 10, 2};
    struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1};
    CHECK_EQ(send_to(&a, &b, bytes, 6), 6);
    CHECK_EQ(rrecv(b.fd, bytes + 10, 1, MSG_PEEK | MSG_TRUNC), 6);
    CHECK_OK(ioctl(b.fd, FIONREAD, &next));
    CHECK_EQ(next, 6);
    CHECK_EQ(rrecvmsg(b.fd, &message, 0), 2);
    CHECK(message.msg_flags == MSG_TRUNC && !strcmp(bytes + 10, "ab"));
    CHECK_ERRNO(rrecv(b.fd, bytes, 1, MSG_DONTWAIT), EAGAIN);
}

/* As on UDP, a receive that faults uses the datagram up, and a peek does not. */
TAGGED_CASE(datagrams_in_a_truncated_mapping_give_efault, "tcp datagram")
{
    struct peer a = bound_peer(), b = bound_peer();
    char *missing = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED,
                         CHECK_OK(memfd_create("empty", 0)), 0);
    CHECK(missing != MAP_FAILED);
    CHECK_ERRNO(send_to(&a, &b, missing, 100), EFAULT);
    acquaint(&a, &b);
    CHECK_ERRNO(send_to(&a, &b, missing, 100), EFAULT);
    CHECK_EQ(send_to(&a, &b, "lost", 4), 4);
    CHECK_ERRNO(rrecv(b.fd, missing, 100, MSG_PEEK), EFAULT);
    CHECK_ERRNO(rrecv(b.fd, missing, 100, 0), EFAULT);
    pass(&a, &b, 5);
}

TAGGED_CASE(a_connected_datagram_socket_hears_only_its_peer, "tcp datagram")
{
    struct peer a = bound_peer(), b = bound_peer(), stranger = bound_peer();
    char byte;
    acquaint(&a, &b);
    acquaint(&stranger, &b);
    CHECK_OK(rconnect(b.fd, SOCKADDR(&a.address), a.address.length));
    CHECK_EQ(send_to(&stranger, &b, "s", 1), 1);
    pass(&a, &b, 5);
    CHECK_EQ(rwrite(b.fd, "b", 1), 1);
    CHECK_EQ(rread(a.fd, &byte, 1), 1);
    CHECK_ERRNO(rrecv(b.fd, &byte, 1, MSG_DONTWAIT), EAGAIN);
}

static void *echo_with_each_wait(void *argument)
{
    struct peer *peers = argument;
    int fd = peers[1].fd, set = CHECK_OK(repoll_create(0));
    struct epoll_event event = {.events = EPOLLIN};
    CHECK_OK(repoll_ctl(set, EPOLL_CTL_ADD, fd, &event));
    for (int round = 0; round < 150; round++) {
        char byte;
        if (round % 3 == 1)
            CHECK_EQ(rpoll(&(struct pollfd){fd, POLLIN, 0}, 1, -1), 1);
        if (round % 3 == 2)
            CHECK_EQ(repoll_wait(set, &event, 1, -1), 1);
        CHECK_EQ(rrecv(fd, &byte, 1, round % 3 ? MSG_DONTWAIT : 0), 1);
        CHECK_EQ(send_to(&peers[1], &peers[0], &byte, 1), 1);
    }
    return NULL;
}

TAGGED_CASE(datagrams_wake_every_kind_of_sleeper, "tcp datagram")
{
    struct peer peers[] = {bound_peer(), bound_peer()};
    pthread_t thread;
    CHECK_EQ(pthread_create(&thread, NULL, echo_with_each_wait, peers), 0);
    for (int round = 0; round < 150; round++) {
        unsigned char byte = round;
        CHECK_EQ(send_to(&peers[0], &peers[1], &byte, 1), 1);
        CHECK_EQ(rrecv(peers[0].fd, &byte, 1, 0), 1);
        CHECK_EQ(byte, round);
    }
    CHECK_EQ(pthread_join(thread, NULL), 0);
    CHECK_PATH(peers[0].fd);
}

TAGGED_CASE(a_datagram_peer_that_restarts_is_found_again, "tcp datagram")
{
    struct peer a = bound_peer(), b = bound_peer();
    char byte;
    acquaint(&a, &b);
    CHECK_OK(rclose(b.fd));
    b.fd = CHECK_OK(rsocket(b.address.storage.ss_family, SOCK_DGRAM, 0));
    CHECK_OK(rbind(b.fd, SOCKADDR(&b.address), b.address.length));
    do
        CHECK_EQ(send_to(&a, &b, "x", 1), 1);
    while (!CHECK_OK(rpoll(&(struct pollfd){b.fd, POLLIN, 0}, 1, 200)));
    CHECK_EQ(rrecv(b.fd, &byte, 1, 0), 1);
}

TAGGED_CASE(a_datagram_rsocket_ignores_plain_udp, "tcp")
{
    struct peer a = bound_peer(), b = bound_peer();
    int plain = CHECK_OK(socket(b.address.storage.ss_family, SOCK_DGRAM, 0));
    for (int count = 0; count < 150; count++)
        CHECK_EQ(sendto(plain, "plain", 5, 0, SOCKADDR(&b.address), b.address.length), 5);
    pass(&a, &b, 3);
}

/* Prints whether the library follows a datagram socket from socket(). */
ROLE(udp)
{
    struct rsrs_socket_info info;
    int fd = CHECK_OK(socket(AF_INET, SOCK_DGRAM, 0));
    puts(rsrs_socket_info(fd, &info, sizeof info) ? "kernel" : "rsocket");
}
