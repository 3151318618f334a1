/* Bad arguments get the kernel's errno, and cost the stream no byte. */
#include <limits.h>
#include <sys/mman.h>

#include "fixture.h"

/* Volatile, so that the compiler does not reject or rewrite the calls. */
static void *volatile null;
static volatile int minus_one = -1;
static volatile size_t too_long = SIZE_MAX;

static void *page_with(int protection)
{
    void *page = mmap(NULL, 4096, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(page != MAP_FAILED);
    return page;
}

static void expect_send_faults(int fd, void *buffer)
{
    struct iovec vector = {buffer, 10};
    CHECK_ERRNO(write(fd, buffer, 10), EFAULT);
    CHECK_ERRNO(send(fd, buffer, 10, 0), EFAULT);
    CHECK_ERRNO(writev(fd, &vector, 1), EFAULT);
    CHECK_ERRNO(sendmsg(fd, &(struct msghdr){.msg_iov = &vector, .msg_iovlen = 1}, 0), EFAULT);
}

static void expect_receive_faults(int fd, void *buffer)
{
    struct iovec vector = {buffer, 10};
    CHECK_ERRNO(read(fd, buffer, 10), EFAULT);
    CHECK_ERRNO(recv(fd, buffer, 10, MSG_PEEK), EFAULT);
    CHECK_ERRNO(readv(fd, &vector, 1), EFAULT);
    CHECK_ERRNO(recvmsg(fd, &(struct msghdr){.msg_iov = &vector, .msg_iovlen = 1}, 0), EFAULT);
    CHECK_EQ(unread_count(fd), UNREAD);
}

DIRECT_CASE(null_buffer_is_a_fault)
{
    struct pair pair = pair_with_unread();
    expect_receive_faults(pair.server.fd, null);
    expect_send_faults(pair.client.fd, null);
    end_receive(&pair.server, UNREAD);
    expect_send_faults(pair.client.fd, null);
    CHECK_ERRNO(recv(pair.server.fd, null, 10, MSG_DONTWAIT), EAGAIN);
    finish_fast(&pair);
}

DIRECT_CASE(null_vector_or_header_is_a_fault)
{
    struct pair pair = pair_with_unread();
    int fd = pair.server.fd;
    CHECK_ERRNO(readv(fd, null, 1), EFAULT);
    CHECK_ERRNO(writev(fd, null, 1), EFAULT);
    CHECK_ERRNO(recvmsg(fd, null, 0), EFAULT);
    CHECK_ERRNO(sendmsg(fd, null, 0), EFAULT);
    CHECK_ERRNO(recvmsg(fd, &(struct msghdr){.msg_iovlen = 1}, 0), EFAULT);
    CHECK_ERRNO(sendmsg(fd, &(struct msghdr){.msg_iovlen = 1}, 0), EFAULT);
    CHECK_ERRNO(recvmmsg(fd, null, 1, 0, NULL), EFAULT);
    CHECK_ERRNO(sendmmsg(fd, null, 1, 0), EFAULT);
    finish_fast(&pair);
}

DIRECT_CASE(empty_transfers_do_not_touch_the_buffer)
{
    struct pair pair = pair_with_unread();
    void *forbidden = page_with(PROT_NONE);
    CHECK_EQ(send(pair.server.fd, forbidden, 0, 0), 0);
    CHECK_EQ(recv(pair.server.fd, forbidden, 0, 0), 0);
    finish_fast(&pair);
}

DIRECT_CASE(bad_vector_sizes_are_refused)
{
    struct pair pair = pair_with_unread();
    int fd = pair.server.fd;
    char byte = 0;
    static struct iovec many[IOV_MAX + 1];
    for (size_t i = 0; i < COUNT(many); i++)
        many[i] = (struct iovec){&byte, 1};
    struct msghdr header = {.msg_iov = many, .msg_iovlen = COUNT(many)};
    CHECK_ERRNO(readv(fd, many, COUNT(many)), EINVAL);
    CHECK_ERRNO(writev(fd, many, COUNT(many)), EINVAL);
    CHECK_ERRNO(recvmsg(fd, &header, 0), EMSGSIZE);
    CHECK_ERRNO(sendmsg(fd, &header, 0), EMSGSIZE);
    CHECK_ERRNO(readv(fd, many, minus_one), EINVAL);
    CHECK_ERRNO(writev(fd, many, minus_one), EINVAL);
    many[1].iov_len = too_long;
    CHECK_ERRNO(readv(fd, many, 2), EINVAL);
    CHECK_ERRNO(writev(fd, many, 2), EINVAL);
    finish_fast(&pair);
}

DIRECT_CASE(impossible_length_is_a_fault)
{
    struct pair pair = pair_with_unread();
    void *page = page_with(PROT_READ | PROT_WRITE);
    CHECK_ERRNO(read(pair.server.fd, page, too_long), EFAULT);
    CHECK_ERRNO(write(pair.server.fd, page, too_long), EFAULT);
    finish_fast(&pair);
}

DIRECT_CASE(sockets_have_no_position)
{
    struct pair pair = pair_with_unread();
    int fd = pair.server.fd;
    char byte = 0;
    struct iovec vector = {&byte, 1};
    CHECK_ERRNO(pread(fd, &byte, 1, 0), ESPIPE);
    CHECK_ERRNO(pwrite(fd, &byte, 1, 0), ESPIPE);
    CHECK_ERRNO(preadv2(fd, &vector, 1, 0, 0), ESPIPE);
    CHECK_ERRNO(pwritev2(fd, &vector, 1, 0, 0), ESPIPE);
    CHECK_ERRNO(preadv2(fd, &vector, 1, -2, 0), EINVAL);
    CHECK_ERRNO(preadv2(fd, &vector, 1, -1, 1 << 30), EOPNOTSUPP);
    CHECK_ERRNO(pwritev2(fd, &vector, 1, -1, 1 << 30), EOPNOTSUPP);
    CHECK_ERRNO(lseek(fd, 0, SEEK_SET), ESPIPE);
    finish_fast(&pair);
}

DIRECT_CASE(connected_socket_refuses_set_up_calls)
{
    struct pair pair = pair_with_unread();
    struct address address = test_address();
    int fd = pair.client.fd;
    CHECK_ERRNO(connect(fd, SOCKADDR(&address), address.length), EISCONN);
    CHECK_ERRNO(bind(fd, SOCKADDR(&address), address.length), EINVAL);
    CHECK_ERRNO(listen(fd, 1), EINVAL);
    CHECK_ERRNO(accept(fd, NULL, NULL), EINVAL);
    CHECK_ERRNO(shutdown(fd, 3), EINVAL);
    finish_fast(&pair);
}

DIRECT_CASE(bad_option_arguments_are_refused)
{
    struct pair pair = pair_with_unread();
    int fd = pair.server.fd, value = 1;
    CHECK_ERRNO(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &value, 1), EINVAL);
    CHECK_ERRNO(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, null, sizeof value), EFAULT);
    CHECK_ERRNO(setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &value, sizeof value), EINVAL);
    CHECK_ERRNO(setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){0, 1000000},
                           sizeof(struct timeval)),
                EDOM);
    CHECK_ERRNO(setsockopt(fd, SOL_SOCKET, 9999, &value, sizeof value), ENOPROTOOPT);
    CHECK_ERRNO(getsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &value, null), EFAULT);
    CHECK_ERRNO(getsockopt(fd, IPPROTO_TCP, TCP_NODELAY, null, &(socklen_t){sizeof value}), EFAULT);
    CHECK_ERRNO(getsockopt(fd, SOL_SOCKET, SO_ERROR, &value, &(socklen_t){-1}), EINVAL);
    CHECK_ERRNO(ioctl(fd, FIONREAD, null), EFAULT);
    CHECK_ERRNO(ioctl(fd, FIONBIO, null), EFAULT);
    CHECK_ERRNO(ioctl(fd, TCGETS, (char[128]){0}), ENOTTY);
    CHECK_ERRNO(fcntl(fd, 9999), EINVAL);
    CHECK_EQ(get_option(fd, IPPROTO_TCP, TCP_NODELAY), 0);
    finish_fast(&pair);
}

DIRECT_CASE(short_address_buffer_is_not_overrun)
{
    struct pair pair = pair_with_unread();
    struct address address = {.length = sizeof(sa_family_t)};
    CHECK_OK(getpeername(pair.server.fd, SOCKADDR(&address), &address.length));
    CHECK_EQ(address.length, test_address().length);
    CHECK_EQ(address.storage.ss_family, test_address().storage.ss_family);
    CHECK_EQ(((struct sockaddr_in *)&address.storage)->sin_port, 0);
    CHECK_ERRNO(getsockname(pair.server.fd, SOCKADDR(&address), null), EFAULT);
    CHECK_ERRNO(getpeername(pair.server.fd, SOCKADDR(&address), &(socklen_t){-1}), EINVAL);
    finish_fast(&pair);
}

DIRECT_CASE(bad_wait_arguments_are_refused)
{
    struct pair pair = pair_with_unread();
    int fd = pair.server.fd, closed = CHECK_OK(dup(fd));
    CHECK_OK(close(closed));
    struct pollfd entry = {.fd = fd, .events = POLLIN};
    fd_set readable;
    FD_ZERO(&readable);
    FD_SET(fd, &readable);
    CHECK_ERRNO(poll(null, 1, 0), EFAULT);
    CHECK_ERRNO(ppoll(&entry, 1, &(struct timespec){0, -1}, NULL), EINVAL);
    CHECK_ERRNO(ppoll(&entry, 1, &(struct timespec){0, 1000000000}, NULL), EINVAL);
    CHECK_ERRNO(select(-1, &readable, NULL, NULL, NULL), EINVAL);
    CHECK_ERRNO(select(fd + 1, &readable, NULL, NULL, &(struct timeval){-1, 0}), EINVAL);
    CHECK_ERRNO(pselect(fd + 1, &readable, NULL, NULL, &(struct timespec){0, -1}, NULL), EINVAL);
    FD_SET(closed, &readable);
    CHECK_ERRNO(select(MAX(fd, closed) + 1, &readable, NULL, NULL, NULL), EBADF);
    finish_fast(&pair);
}

DIRECT_CASE(bad_epoll_arguments_are_refused)
{
    struct pair pair = pair_with_unread();
    int fd = pair.server.fd, set = CHECK_OK(epoll_create1(0));
    struct epoll_event event = {.events = EPOLLIN};
    CHECK_ERRNO(epoll_ctl(set, EPOLL_CTL_MOD, fd, &event), ENOENT);
    CHECK_ERRNO(epoll_ctl(set, EPOLL_CTL_DEL, fd, NULL), ENOENT);
    CHECK_ERRNO(epoll_ctl(set, EPOLL_CTL_ADD, fd, null), EFAULT);
    CHECK_ERRNO(epoll_ctl(set, 99, fd, &event), EINVAL);
    CHECK_ERRNO(epoll_ctl(-1, EPOLL_CTL_ADD, fd, &event), EBADF);
    CHECK_ERRNO(epoll_ctl(pair.client.fd, EPOLL_CTL_ADD, fd, &event), EINVAL);
    CHECK_ERRNO(epoll_ctl(set, EPOLL_CTL_ADD, fd,
                          &(struct epoll_event){.events = EPOLLEXCLUSIVE | EPOLLONESHOT}),
                EINVAL);
    CHECK_OK(epoll_ctl(set, EPOLL_CTL_ADD, fd, &event));
    CHECK_ERRNO(epoll_ctl(set, EPOLL_CTL_ADD, fd, &event), EEXIST);
    CHECK_ERRNO(epoll_ctl(set, EPOLL_CTL_MOD, fd, &(struct epoll_event){.events = EPOLLEXCLUSIVE}),
                EINVAL);
    CHECK_ERRNO(epoll_wait(set, &event, minus_one + 1, 0), EINVAL);
    CHECK_ERRNO(epoll_wait(set, &event, minus_one, 0), EINVAL);
    CHECK_ERRNO(epoll_wait(set, null, 1, 0), EFAULT);
    CHECK_ERRNO(epoll_wait(fd, &event, 1, 0), EINVAL);
    CHECK_ERRNO(epoll_pwait2(set, &event, 1, &(struct timespec){0, -1}, NULL), EINVAL);
    CHECK_EQ(epoll_wait(set, &event, 1, 0), 1);
    finish_fast(&pair);
}

DIRECT_CASE(bad_dup_arguments_are_refused)
{
    struct pair pair = pair_with_unread();
    int fd = pair.server.fd;
    CHECK_ERRNO(dup2(fd, -1), EBADF);
    CHECK_ERRNO(dup2(fd, INT_MAX), EBADF);
    CHECK_ERRNO(dup2(-1, fd), EBADF);
    CHECK_ERRNO(dup3(fd, fd, 0), EINVAL);
    CHECK_ERRNO(dup3(pair.client.fd, fd, O_NONBLOCK), EINVAL);
    CHECK_ERRNO(fcntl(fd, F_DUPFD, -1), EINVAL);
    CHECK_ERRNO(close_range(fd, fd - 1, 0), EINVAL);
    CHECK_ERRNO(close_range(fd, fd, 1 << 20), EINVAL);
    finish_fast(&pair);
}

DIRECT_CASE(closed_descriptor_is_bad)
{
    struct pair pair = pair_with_unread();
    int fd = pair.server.fd;
    char byte = 0;
    pair.server.fd = CHECK_OK(dup(fd));
    CHECK_OK(close(fd));
    CHECK_ERRNO(read(fd, &byte, 1), EBADF);
    CHECK_ERRNO(write(fd, &byte, 1), EBADF);
    CHECK_ERRNO(shutdown(fd, SHUT_RDWR), EBADF);
    CHECK_ERRNO(ioctl(fd, FIONREAD, &(int){0}), EBADF);
    CHECK_ERRNO(close(fd), EBADF);
    CHECK_EQ(poll_one(fd, POLLIN, 0), POLLNVAL);
    finish_fast(&pair);
}

DIRECT_CASE(unconnected_sockets_refuse_data_calls)
{
    struct address address;
    int sockets[] = {test_socket(0), listener_open(&address)};
    char byte = 0;
    for (size_t i = 0; i < COUNT(sockets); i++) {
        CHECK_ERRNO(recv(sockets[i], &byte, 1, 0), ENOTCONN);
        CHECK_ERRNO(send(sockets[i], &byte, 1, MSG_NOSIGNAL), EPIPE);
        CHECK_ERRNO(getpeername(sockets[i], SOCKADDR(&address), &address.length), ENOTCONN);
    }
    CHECK_ERRNO(shutdown(sockets[0], SHUT_RDWR), ENOTCONN);
    CHECK_ERRNO(connect(sockets[0], SOCKADDR(&address), 1), EINVAL);
    CHECK_ERRNO(connect(sockets[0], null, address.length), EFAULT);
    CHECK_ERRNO(bind(sockets[0], SOCKADDR(&address), address.length), EADDRINUSE);
    CHECK_ERRNO(accept4(sockets[1], NULL, NULL, 1), EINVAL);
    set_nonblocking(sockets[1], true);
    CHECK_ERRNO(accept(sockets[1], NULL, NULL), EAGAIN);
}

DIRECT_CASE(port_without_a_listener_refuses)
{
    struct address address = test_address();
    int reserved = test_socket(0), fd = test_socket(0);
    CHECK_OK(bind(reserved, SOCKADDR(&address), address.length));
    CHECK_OK(getsockname(reserved, SOCKADDR(&address), &address.length));
    CHECK_ERRNO(connect(fd, SOCKADDR(&address), address.length), ECONNREFUSED);
}
