/* The connections between workers and driver, and the path that they are on. */
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include "api.h"
#include "stress.h"

enum { SETTLE_LIMIT_MS = 30000, SMALL_BUFFER = 8192 };
enum message { PING, SETTLED, UNSETTLED };

static void set_option(int socket, int level, int name, int value)
{
    CHECK_OK(API(setsockopt)(socket, level, name, &value, sizeof value));
}

/* Small buffers make back-pressure cheap. Accepted sockets inherit them. */
static int open_socket(void)
{
    int fd = CHECK_OK(API(socket)(test_address().storage.ss_family, SOCK_STREAM, 0));
    set_option(fd, SOL_SOCKET, SO_SNDBUF, SMALL_BUFFER);
    set_option(fd, SOL_SOCKET, SO_RCVBUF, SMALL_BUFFER);
    set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    return fd;
}

/* The end of a handshake reaches a sleeper through the gate alone. Set-up never relies on that, so
 * that a build with a mute gate gets as far as the rounds. */
static void await_handshake(int fd, short event)
{
    while (CHECK_OK(API(poll)(&(struct pollfd){fd, event, 0}, 1, 5)) == 0) {
    }
}

void accept_links(struct run *run)
{
    struct address *address = &run->stage->address;
    *address = test_address();
    int listener = open_socket();
    CHECK_OK(API(bind)(listener, SOCKADDR(address), address->length));
    CHECK_OK(API(listen)(listener, MAX_SOCKETS));
    CHECK_OK(API(getsockname)(listener, SOCKADDR(address), &address->length));
    for (int i = 0; i < run->scenario.sockets; i++) {
        /* One at a time, so that both ends number them alike. */
        counter_raise(&run->stage->listening);
        await_handshake(listener, POLLIN);
        run->sockets[i] = CHECK_OK(API(accept)(listener, NULL, NULL));
    }
    CHECK_OK(API(close)(listener));
}

void connect_links(struct run *run)
{
    struct address *address = &run->stage->address;
    for (int i = 0; i < run->scenario.sockets; i++) {
        counter_await(&run->stage->listening, i + 1);
        int fd = run->sockets[i] = open_socket();
        CHECK_OK(API(fcntl)(fd, F_SETFL, O_NONBLOCK));
        CHECK(API(connect)(fd, SOCKADDR(address), address->length) == 0 || errno == EINPROGRESS);
        await_handshake(fd, POLLOUT);
        CHECK_OK(API(fcntl)(fd, F_SETFL, 0));
    }
}

/* The two ends take turns, so that each message finds its reader outside any call: one for a reader
 * that is asleep would go through the kernel. */
static uint32_t turns_taken;

static void tell(const struct run *run, int socket, uint8_t message)
{
    CHECK_EQ(API(send)(socket, &message, 1, 0), 1);
    turns_taken++;
    counter_raise(&run->stage->told);
}

static enum message hear(const struct run *run, int socket)
{
    uint8_t message;
    counter_await(&run->stage->told, ++turns_taken);
    CHECK_EQ(API(recv)(socket, &message, 1, 0), 1);
    return message;
}

static bool carried_both_ways(int socket, uint64_t sent, uint64_t received)
{
    if (path_info(socket).path != path_expected())
        return false;
    return path_expected() == PATH_TCP ||
           (path_fast_sent(socket) > sent && path_fast_received(socket) > received);
}

static void settle(const struct run *run, int socket, bool leads)
{
    uint64_t sent = path_fast_sent(socket), received = path_fast_received(socket);
    if (!leads) {
        while (hear(run, socket) == PING)
            tell(run, socket, carried_both_ways(socket, sent, received) ? SETTLED : UNSETTLED);
        return;
    }
    for (int64_t deadline = now_ms() + SETTLE_LIMIT_MS; now_ms() < deadline;) {
        tell(run, socket, PING);
        if (hear(run, socket) == SETTLED && carried_both_ways(socket, sent, received)) {
            tell(run, socket, SETTLED);
            return;
        }
    }
    CHECK_PATH(socket);
    FAIL("the expected path does not carry a ping-pong");
}

/* Plays ping-pong until the expected path has carried new bytes each way on every connection. */
void settle_links(const struct run *run, bool leads)
{
    for (int i = 0; i < run->scenario.sockets; i++)
        settle(run, run->sockets[i], leads);
}

uint64_t path_bytes(const struct run *run)
{
    uint64_t total = 0;
    for (int i = 0; i < run->scenario.sockets; i++) {
        CHECK_PATH(run->sockets[i]);
        total += path_fast_sent(run->sockets[i]) + path_fast_received(run->sockets[i]);
    }
    return total;
}
