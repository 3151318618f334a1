/* What a message on a busy connection costs. Run under strace, which counts between the marks. */
#include <poll.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/select.h>
#include <unistd.h>

#include "lifecycle.h"

enum { MESSAGE = 64 };

static int epoll;

static void in_recv(int fd)
{
    (void)fd;
}

static void in_poll(int fd)
{
    CHECK_EQ(poll(&(struct pollfd){fd, POLLIN, 0}, 1, -1), 1);
}

static void in_select(int fd)
{
    fd_set readable;
    FD_ZERO(&readable);
    FD_SET(fd, &readable);
    CHECK_EQ(select(fd + 1, &readable, NULL, NULL, NULL), 1);
}

static void in_epoll(int fd)
{
    struct epoll_event event;
    CHECK_EQ(epoll_wait(epoll, &event, 1, -1), 1);
    CHECK_EQ(event.data.fd, fd);
}

static void exchange(struct pair *pair, void (*wait)(int), long messages)
{
    for (long i = 0; i < messages; i++) {
        struct end *from = i % 2 ? &pair->server : &pair->client,
                   *to = i % 2 ? &pair->client : &pair->server;
        end_send(from, MESSAGE);
        wait(to->fd);
        end_receive(to, MESSAGE);
    }
}

/* One thread plays both ends, so that the count does not depend on who gets a CPU. */
static void measure(void (*wait)(int))
{
    long messages = setting_number("TEST_MESSAGES", 100000);
    struct pair pair = pair_fast();
    epoll = CHECK_OK(epoll_create1(0));
    for (int i = 0; wait == in_epoll && i < 2; i++) {
        struct epoll_event event = {.events = EPOLLIN,
                                    .data.fd = i ? pair.server.fd : pair.client.fd};
        CHECK_OK(epoll_ctl(epoll, EPOLL_CTL_ADD, event.data.fd, &event));
    }
    exchange(&pair, wait, 1000);

    long allocated = allocations(), size = read_field("/proc/self/status", "VmSize:");
    uint64_t carried = path_fast_sent(pair.client.fd) + path_fast_sent(pair.server.fd);
    /* Reading the size allocates, which shows that the counter works. */
    CHECK_GT(allocations(), allocated);
    allocated = allocations();
    int64_t start = now_us();
    mark_trace("begin");
    exchange(&pair, wait, messages);
    mark_trace("end");
    int64_t elapsed = now_us() - start;
    CHECK_EQ(allocations(), allocated);
    CHECK_EQ(read_field("/proc/self/status", "VmSize:"), size);
    CHECK_PATH(pair.client.fd);
    CHECK_PATH(pair.server.fd);
    carried = path_fast_sent(pair.client.fd) + path_fast_sent(pair.server.fd) - carried;
    printf("messages=%ld fast_messages=%lu microseconds=%ld\n", messages, carried / MESSAGE,
           elapsed);
}

CASE(busy_recv)
{
    measure(in_recv);
}

CASE(busy_poll)
{
    measure(in_poll);
}

CASE(busy_select)
{
    measure(in_select);
}

CASE(busy_epoll)
{
    measure(in_epoll);
}

/* Here the answer is not there yet, so both ends wait. Only a long RSRS_SPIN_US keeps them awake.
 */
CASE(busy_round_trips)
{
    struct address address;
    pid_t peer = start_echo_process(&address, 1);
    struct end end = echoed_end(connect_to(&address), 0);
    warm_up(&end);
    long trips = 0, most = setting_number("TEST_MESSAGES", 100000) / 2;
    uint64_t carried = fast_bytes(end.fd);
    int64_t start = now_us();
    mark_trace("begin");
    /* Two spinners that have to share a CPU take a time slice for each message. */
    for (; trips < most && now_us() - start < 2000000; trips++)
        round_trip(&end, MESSAGE);
    mark_trace("end");
    int64_t elapsed = now_us() - start;
    CHECK_PATH(end.fd);
    carried = fast_bytes(end.fd) - carried;
    printf("messages=%ld fast_messages=%lu microseconds=%ld\n", 2 * trips, carried / MESSAGE,
           elapsed);
    CHECK_OK(close(end.fd));
    await_success(peer);
}
