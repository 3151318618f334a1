/* Every way to send and to receive plain bytes. */
#include "fortified.h"

typedef ssize_t (*transfer)(int fd, char *buffer, size_t length);

#define HALVES ((struct iovec[]){{buffer, length / 2}, {buffer + length / 2, length - length / 2}})
#define HEADER ((struct msghdr){.msg_iov = HALVES, .msg_iovlen = 2})

static const size_t sizes[] = {1, 2, 63, 64, 65, 4096, 20001};
static char scratch[BULK];

static void send_by(transfer call, struct end *end, size_t length)
{
    stream_produce(&end->out, scratch, length);
    CHECK_EQ(call(end->fd, scratch, length), length);
}

static void receive_by(transfer call, struct end *end, size_t length)
{
    while (length > 0) {
        scratch[length] = 'x';
        ssize_t count = call(end->fd, scratch, length);
        CHECK_GT(count, 0);
        CHECK_LE(count, length);
        CHECK_EQ(scratch[length], 'x');
        stream_consume(&end->in, scratch, count);
        length -= count;
    }
}

static void check_sender(transfer call)
{
    struct pair pair = pair_with_unread();
    for (size_t i = 0; i < COUNT(sizes); i++) {
        send_by(call, &pair.client, sizes[i]);
        end_send(&pair.client, 7);
    }
    pair_drain(&pair);

    pthread_t reader = once_asleep(receive_bulk, &pair.server);
    send_by(call, &pair.client, BULK);
    join(reader);
    finish_fast(&pair);

    uint64_t before = path_fast_sent(pair.client.fd);
    send_by(call, &pair.client, MESSAGE);
    CHECK_CARRIED(pair.client.fd, before + MESSAGE, 0);
    finish_fast(&pair);
}

static void check_receiver(transfer call)
{
    struct pair pair = pair_with_unread();
    uint64_t before = path_fast_received(pair.server.fd);
    receive_by(call, &pair.server, 1);
    receive_by(call, &pair.server, UNREAD - 1);
    CHECK_CARRIED(pair.server.fd, 0, MAX(before, UNREAD));
    for (size_t i = 0; i < COUNT(sizes); i++) {
        end_send(&pair.client, sizes[i]);
        receive_by(call, &pair.server, sizes[i]);
    }

    pthread_t writer = once_asleep(send_bulk, &pair.client);
    receive_by(call, &pair.server, BULK);
    join(writer);

    set_nonblocking(pair.server.fd, true);
    CHECK_ERRNO(call(pair.server.fd, scratch, 2), EAGAIN);
    finish_fast(&pair);
}

#define VARIANT(check, name, call)                                \
    static ssize_t by_##name(int fd, char *buffer, size_t length) \
    {                                                             \
        return call;                                              \
    }                                                             \
    DIRECT_CASE(name##_carries_the_stream)                        \
    {                                                             \
        check(by_##name);                                         \
    }

#define ONE_OF_MANY(call)                            \
    ({                                               \
        struct mmsghdr many = {.msg_hdr = HEADER};   \
        (call) == 1 ? (ssize_t)many.msg_len : -1;    \
    })

static ssize_t sendto_with_address(int fd, char *buffer, size_t length)
{
    struct address ignored = test_address();
    return sendto(fd, buffer, length, 0, SOCKADDR(&ignored), ignored.length);
}

VARIANT(check_sender, write, write(fd, buffer, length))
VARIANT(check_sender, writev, writev(fd, HALVES, 2))
VARIANT(check_sender, send, send(fd, buffer, length, 0))
VARIANT(check_sender, sendto, sendto(fd, buffer, length, 0, NULL, 0))
VARIANT(check_sender, sendto_with_address, sendto_with_address(fd, buffer, length))
VARIANT(check_sender, sendmsg, sendmsg(fd, &HEADER, 0))
VARIANT(check_sender, sendmmsg, ONE_OF_MANY(sendmmsg(fd, &many, 1, 0)))
VARIANT(check_sender, pwritev2, pwritev2(fd, HALVES, 2, -1, 0))
VARIANT(check_sender, pwritev64v2, pwritev64v2(fd, HALVES, 2, -1, 0))
VARIANT(check_sender, syscall_write, syscall(SYS_write, fd, buffer, length))
VARIANT(check_sender, syscall_writev, syscall(SYS_writev, fd, HALVES, 2))
VARIANT(check_sender, syscall_sendto, syscall(SYS_sendto, fd, buffer, length, 0, NULL, 0))
VARIANT(check_sender, syscall_sendmsg, syscall(SYS_sendmsg, fd, &HEADER, 0))

VARIANT(check_receiver, read, read(fd, buffer, length))
VARIANT(check_receiver, readv, readv(fd, HALVES, 2))
VARIANT(check_receiver, recv, recv(fd, buffer, length, 0))
VARIANT(check_receiver, recvfrom, recvfrom(fd, buffer, length, 0, NULL, NULL))
VARIANT(check_receiver, recvmsg, recvmsg(fd, &HEADER, 0))
VARIANT(check_receiver, recvmmsg, ONE_OF_MANY(recvmmsg(fd, &many, 1, 0, NULL)))
VARIANT(check_receiver, preadv2, preadv2(fd, HALVES, 2, -1, 0))
VARIANT(check_receiver, preadv64v2, preadv64v2(fd, HALVES, 2, -1, 0))
VARIANT(check_receiver, read_chk, __read_chk(fd, buffer, length, length))
VARIANT(check_receiver, recv_chk, __recv_chk(fd, buffer, length, length, 0))
VARIANT(check_receiver, recvfrom_chk, __recvfrom_chk(fd, buffer, length, length, 0, NULL, NULL))
VARIANT(check_receiver, syscall_read, syscall(SYS_read, fd, buffer, length))
VARIANT(check_receiver, syscall_readv, syscall(SYS_readv, fd, HALVES, 2))
VARIANT(check_receiver, syscall_recvfrom, syscall(SYS_recvfrom, fd, buffer, length, 0, NULL, NULL))
VARIANT(check_receiver, syscall_recvmsg, syscall(SYS_recvmsg, fd, &HEADER, 0))
