#include "pair.h"

#include <fcntl.h>
#include <netdb.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "check.h"
#include "path.h"
#include "process.h"
#include "unseen.h"

enum { PING_BYTES = 16, WARM_UP_LIMIT_MS = 10000, ARRIVAL_LIMIT_MS = 10000 };

struct address test_address(void)
{
    const char *host = getenv("TEST_ADDRESS") ?: "127.0.0.1";
    struct addrinfo hints = {.ai_flags = AI_NUMERICHOST, .ai_family = AF_INET}, *found;
    if (strchr(host, ':'))
        hints.ai_family = AF_INET6;
    if (getaddrinfo(host, NULL, &hints, &found) != 0)
        FAIL("TEST_ADDRESS=%s is not an IP address", host);
    struct address address = {.length = found->ai_addrlen};
    memcpy(&address.storage, found->ai_addr, found->ai_addrlen);
    freeaddrinfo(found);
    return address;
}

int test_socket(int flags)
{
    return CHECK_OK(socket(test_address().storage.ss_family, SOCK_STREAM | flags, 0));
}

/* The library does not see the thread come and go, as it would not in a process that lives there. */
static int socket_in(const char *network)
{
    int near = CHECK_OK(open("/proc/thread-self/ns/net", O_RDONLY)), far = CHECK_OK(open(network, O_RDONLY));
    CHECK_EQ(unseen_call(SYS_setns, far, CLONE_NEWNET, 0, 0), 0);
    CHECK_OK(close(far));
    int home = CHECK_OK(fcntl(near, F_DUPFD, near + 1));
    CHECK_OK(close(near));
    int fd = test_socket(0);
    CHECK_EQ(unseen_call(SYS_setns, home, CLONE_NEWNET, 0, 0), 0);
    CHECK_OK(close(home));
    return fd;
}

int listener_open(struct address *address)
{
    *address = test_address();
    const char *network = getenv("TEST_SERVER_NETWORK");
    int listener = network ? socket_in(network) : test_socket(0);
    CHECK_OK(bind(listener, SOCKADDR(address), address->length));
    CHECK_OK(listen(listener, SOMAXCONN));
    CHECK_OK(getsockname(listener, SOCKADDR(address), &address->length));
    return listener;
}

int connect_to(const struct address *address)
{
    int fd = CHECK_OK(socket(address->storage.ss_family, SOCK_STREAM, 0));
    CHECK_OK(connect(fd, SOCKADDR(address), address->length));
    return fd;
}

struct pair pair_of(int client, int server)
{
    static atomic_ullong next_key;
    uint64_t key = atomic_fetch_add(&next_key, 2);
    return (struct pair){
        .client = {.fd = client, .out.key = key, .in.key = key + 1},
        .server = {.fd = server, .out.key = key + 1, .in.key = key},
    };
}

struct pair pair_connect(void)
{
    struct address address;
    int listener = listener_open(&address);
    int client = connect_to(&address);
    int server = CHECK_OK(accept(listener, NULL, NULL));
    CHECK_OK(close(listener));
    return pair_of(client, server);
}

struct pair pair_fast(void)
{
    struct pair pair = pair_connect();
    pair_warm_up(&pair);
    return pair;
}

void end_send(struct end *end, size_t length)
{
    stream_write(&end->out, end->fd, length);
}

void end_receive(struct end *end, size_t length)
{
    stream_read(&end->in, end->fd, length);
}

void pair_drain(struct pair *pair)
{
    end_receive(&pair->server, pair->client.out.offset - pair->server.in.offset);
    end_receive(&pair->client, pair->server.out.offset - pair->client.in.offset);
}

static bool pings_on_expected_path(struct end *from, struct end *to)
{
    uint64_t before = path_fast_sent(from->fd);
    end_send(from, PING_BYTES);
    end_receive(to, PING_BYTES);
    bool fast = path_fast_sent(from->fd) > before;
    return path_info(from->fd).path == path_expected() && fast == (path_expected() != PATH_TCP);
}

void pair_warm_up(struct pair *pair)
{
    if (path_expected() != PATH_TCP && !path_library_loaded())
        FAIL("TEST_PATH names a fast path, but the library is not loaded");
    pair_drain(pair);
    int64_t deadline = now_ms() + WARM_UP_LIMIT_MS;
    do {
        bool there = pings_on_expected_path(&pair->client, &pair->server);
        bool back = pings_on_expected_path(&pair->server, &pair->client);
        if (there && back)
            return;
    } while (now_ms() < deadline);
    CHECK_PATH(pair->client.fd);
    CHECK_PATH(pair->server.fd);
    FAIL("the expected path is in force, but does not carry a ping-pong");
}

void await_unread(int fd, size_t length)
{
    int64_t deadline = now_ms() + ARRIVAL_LIMIT_MS;
    for (;;) {
        int unread;
        CHECK_OK(ioctl(fd, FIONREAD, &unread));
        if ((size_t)unread >= length)
            return;
        if (now_ms() > deadline)
            FAIL("FIONREAD stays at %d of %zu bytes", unread, length);
        sched_yield();
    }
}

void leave_unread(struct end *from, struct end *to, size_t length)
{
    CHECK_EQ(from->out.offset, to->in.offset);
    uint64_t before = path_fast_sent(from->fd);
    end_send(from, length);
    CHECK_CARRIED(from->fd, before + length, 0);
    await_unread(to->fd, length);
}

void pair_leave_unread(struct pair *pair, size_t length)
{
    leave_unread(&pair->client, &pair->server, length);
    leave_unread(&pair->server, &pair->client, length);
}

void pair_close(struct pair *pair)
{
    CHECK_OK(close(pair->client.fd));
    CHECK_OK(close(pair->server.fd));
}

void pair_exchange(struct pair *pair, unsigned rounds, size_t length)
{
    for (unsigned round = 0; round < rounds; round++) {
        end_send(&pair->client, length);
        end_receive(&pair->server, length);
        end_send(&pair->server, length);
        end_receive(&pair->client, length);
    }
}
