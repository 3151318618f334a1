/* Connections come and go in one process, and leave nothing behind.
 *
 *   TEST_CONNECTIONS   how many (default 500) */
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "lifecycle.h"

/* Allocators keep some freed memory. A leak of 3 bytes a connection exceeds this in a full run. */
enum { MEMORY_SLACK_KIB = 256, RELEASE_LIMIT_MS = 20000 };

struct holdings {
    long descriptors, mappings, threads, virtual_kib, private_kib, pinned_kib;
    char rdma[1024];
};

/* Counts of queue pairs, completion queues, memory regions and the like, for each device. */
static void read_rdma_resources(char *text, size_t size)
{
    FILE *tool = popen("env -u LD_PRELOAD rdma resource show", "r");
    CHECK(tool != NULL);
    text[fread(text, 1, size - 1, tool)] = '\0';
    CHECK_EQ(pclose(tool), 0);
    CHECK(strstr(text, " qp ") != NULL);
}

static struct holdings holdings(void)
{
    struct holdings held = {0};
    if (path_expected() == PATH_RDMA)
        read_rdma_resources(held.rdma, sizeof held.rdma);
    held.descriptors = count_entries("/proc/self/fd");
    held.threads = count_entries("/proc/self/task");
    held.mappings = count_lines("/proc/self/maps");
    held.virtual_kib = read_field("/proc/self/status", "VmSize:");
    held.private_kib = read_field("/proc/self/smaps_rollup", "Anonymous:");
    held.pinned_kib = read_field("/proc/self/status", "VmPin:");
    return held;
}

static void print(const char *when, const struct holdings *held)
{
    printf("%s: descriptors=%ld mappings=%ld threads=%ld virtual_kib=%ld private_kib=%ld "
           "pinned_kib=%ld\n%s",
           when, held->descriptors, held->mappings, held->threads, held->virtual_kib,
           held->private_kib, held->pinned_kib, held->rdma);
    fflush(stdout);
}

static bool is_back(const struct holdings *now, const struct holdings *then)
{
    return now->descriptors <= then->descriptors && now->mappings <= then->mappings &&
           now->threads <= then->threads && now->pinned_kib <= then->pinned_kib &&
           now->virtual_kib <= then->virtual_kib + MEMORY_SLACK_KIB &&
           now->private_kib <= then->private_kib + MEMORY_SLACK_KIB &&
           strcmp(now->rdma, then->rdma) == 0;
}

/* A connection's RDMA resources outlive close until the peer has answered, and its memory is pooled
 * for a moment more. */
static struct holdings settled_holdings(void)
{
    /* The service thread ends once its lanes have closed. */
    for (int64_t deadline = now_ms() + RELEASE_LIMIT_MS;
         path_expected() == PATH_SHM && holdings().threads > 1; usleep(10000))
        CHECK_LT(now_ms(), deadline);
    struct holdings held = holdings();
    for (int64_t deadline = now_ms() + RELEASE_LIMIT_MS; path_expected() == PATH_RDMA;) {
        usleep(500000);
        struct holdings later = holdings();
        if (held.pinned_kib == 0 && is_back(&held, &later) && is_back(&later, &held))
            break;
        CHECK_LT(now_ms(), deadline);
        held = later;
    }
    return held;
}

/* Every way of waiting, each of which may keep state of its own, and several ways of ending. */
static void use_once(const struct address *address, int listener, int epoll, long number)
{
    int client = connect_to(address);
    struct pair pair = pair_of(client, CHECK_OK(accept(listener, NULL, NULL)));
    pair_warm_up(&pair);
    struct epoll_event event = {.events = EPOLLIN};
    CHECK_OK(epoll_ctl(epoll, EPOLL_CTL_ADD, pair.server.fd, &event));
    end_send(&pair.client, 100);
    CHECK_EQ(epoll_wait(epoll, &event, 1, -1), 1);
    CHECK_EQ(poll(&(struct pollfd){pair.server.fd, POLLIN, 0}, 1, -1), 1);
    CHECK_PATH(pair.client.fd);
    CHECK_PATH(pair.server.fd);

    /* Most end in a reset, by a close with bytes unread, or the ports would run out in TIME_WAIT.
     */
    if (number % 8 > 1) {
        CHECK_OK(close(pair.server.fd));
        CHECK_OK(close(pair.client.fd));
        return;
    }
    pair_drain(&pair);
    int first = number % 8 ? pair.server.fd : pair.client.fd,
        second = number % 8 ? pair.client.fd : pair.server.fd;
    CHECK_OK(close(first));
    CHECK_EQ(read(second, &(char){0}, 1), 0);
    CHECK_OK(close(second));
}

CASE(connections_leave_nothing)
{
    long connections = setting_number("TEST_CONNECTIONS", 500);
    struct address address;
    int listener = listener_open(&address), epoll = CHECK_OK(epoll_create1(0));
    printf("connections=%ld\n", connections);
    use_once(&address, listener, epoll, 0);
    struct holdings first = settled_holdings();
    print("after the first", &first);
    for (long number = 1; number < connections; number++)
        use_once(&address, listener, epoll, number);
    struct holdings last = settled_holdings();
    print("after the last", &last);
    CHECK(is_back(&last, &first));
}

/* For valgrind, whose own memory would spoil the measurement. */
TAGGED_CASE(connections_come_and_go, "on-request")
{
    struct address address;
    int listener = listener_open(&address), epoll = CHECK_OK(epoll_create1(0));
    for (long number = 0; number < 16; number++)
        use_once(&address, listener, epoll, number);
}
