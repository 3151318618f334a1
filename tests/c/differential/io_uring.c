/* io_uring reaches sockets behind libc's back, so setting up a ring may demote them. */
#include <liburing.h>
#include <sys/mman.h>

#include "epoll_set.h"

enum { RING_ENTRIES = 4 };

/* One way to set up a ring, and to run a single request on it to its result. */
struct driver {
    void (*set_up)(void);
    int (*run)(const struct io_uring_sqe *request);
};

static struct io_uring library_ring;

static void library_set_up(void)
{
    CHECK_EQ(io_uring_queue_init(RING_ENTRIES, &library_ring, 0), 0);
}

static void library_set_up_with_parameters(void)
{
    CHECK_EQ(io_uring_queue_init_params(RING_ENTRIES, &library_ring, &(struct io_uring_params){0}),
             0);
}

static int library_run(const struct io_uring_sqe *request)
{
    struct io_uring_cqe *completion;
    *io_uring_get_sqe(&library_ring) = *request;
    CHECK_EQ(io_uring_submit(&library_ring), 1);
    CHECK_EQ(io_uring_wait_cqe(&library_ring, &completion), 0);
    int result = completion->res;
    io_uring_cqe_seen(&library_ring, completion);
    return result;
}

static struct {
    int fd;
    struct io_uring_params layout;
    char *queues;
    struct io_uring_sqe *requests;
    unsigned done;
} raw;

static void *map_ring(size_t size, off_t offset)
{
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, raw.fd, offset);
    CHECK(memory != MAP_FAILED);
    return memory;
}

static void raw_set_up(void)
{
    raw.fd = CHECK_OK(syscall(SYS_io_uring_setup, RING_ENTRIES, &raw.layout));
    CHECK(raw.layout.features & IORING_FEAT_SINGLE_MMAP);
    raw.queues =
        map_ring(raw.layout.sq_off.array + RING_ENTRIES * sizeof(unsigned), IORING_OFF_SQ_RING);
    raw.requests = map_ring(RING_ENTRIES * sizeof *raw.requests, IORING_OFF_SQES);
}

/* The index array stays zeroed, so every submission names the first request. */
static int raw_run(const struct io_uring_sqe *request)
{
    struct io_uring_cqe *completions = (void *)(raw.queues + raw.layout.cq_off.cqes);
    raw.requests[0] = *request;
    __atomic_store_n((unsigned *)(raw.queues + raw.layout.sq_off.tail), raw.done + 1,
                     __ATOMIC_RELEASE);
    CHECK_EQ(syscall(SYS_io_uring_enter, raw.fd, 1, 1, IORING_ENTER_GETEVENTS, NULL, 0), 1);
    int result = completions[raw.done++ % raw.layout.cq_entries].res;
    __atomic_store_n((unsigned *)(raw.queues + raw.layout.cq_off.head), raw.done, __ATOMIC_RELEASE);
    return result;
}

static void ring_receive(const struct driver *driver, struct end *end, size_t length)
{
    char buffer[UNREAD];
    struct io_uring_sqe request = {0};
    io_uring_prep_recv(&request, end->fd, buffer, length, MSG_WAITALL);
    CHECK_EQ(driver->run(&request), length);
    stream_consume(&end->in, buffer, length);
}

static void ring_send(const struct driver *driver, struct end *end)
{
    char buffer[MESSAGE];
    struct io_uring_sqe request = {0};
    stream_produce(&end->out, buffer, sizeof buffer);
    io_uring_prep_send(&request, end->fd, buffer, sizeof buffer, 0);
    CHECK_EQ(driver->run(&request), sizeof buffer);
}

/* The plain calls in between would be enough to promote the connection. */
static void mix_ring_and_plain_calls(const struct driver *driver, struct pair *pair)
{
    for (int round = 0; round < 10; round++) {
        ping_pong(pair, BUSY_ROUNDS / 10);
        end_send(&pair->client, MESSAGE);
        ring_receive(driver, &pair->server, MESSAGE);
        ring_send(driver, &pair->server);
        end_receive(&pair->client, MESSAGE);
    }
    finish_on_any_path(pair);
}

static void check_ring_first(const struct driver *driver)
{
    driver->set_up();
    struct pair pair = pair_connect();
    mix_ring_and_plain_calls(driver, &pair);
}

static void check_connection_first(const struct driver *driver)
{
    struct pair pair = pair_with_unread();
    driver->set_up();
    ring_send(driver, &pair.server);
    pair_drain(&pair);
    mix_ring_and_plain_calls(driver, &pair);
}

static void check_unread_bytes(const struct driver *driver)
{
    struct pair pair = pair_with_unread();
    driver->set_up();
    struct io_uring_sqe request = {0};
    io_uring_prep_poll_add(&request, pair.server.fd, POLLIN);
    CHECK_EQ(driver->run(&request), POLLIN);
    ring_receive(driver, &pair.server, UNREAD);
    finish_on_any_path(&pair);
}

/* As libuv does: the entry is made through the ring, and the wait is a plain epoll_wait. */
static void check_epoll_entry(const struct driver *driver)
{
    struct pair pair = pair_with_unread();
    driver->set_up();
    int fd = pair.server.fd, set = CHECK_OK(epoll_create1(0));
    struct epoll_event event = {EPOLLIN, {.fd = fd}};
    struct io_uring_sqe request = {0};
    io_uring_prep_epoll_ctl(&request, set, fd, EPOLL_CTL_ADD, &event);
    CHECK_EQ(driver->run(&request), 0);
    for (int round = 0; round < BUSY_ROUNDS; round++) {
        AWAIT_EVENT(set, fd, EPOLLIN);
        end_send(&pair.server, MESSAGE);
        pair_drain(&pair);
        end_send(&pair.client, MESSAGE);
    }
    finish_on_any_path(&pair);
}

#define DRIVER(name, set_up, run)                           \
    static const struct driver name = {set_up, run};        \
    CASE(name##_set_up_before_the_connection)               \
    {                                                       \
        check_ring_first(&name);                            \
    }                                                       \
    CASE(name##_set_up_after_the_promotion)                 \
    {                                                       \
        check_connection_first(&name);                      \
    }                                                       \
    CASE(name##_reads_unread_bytes)                         \
    {                                                       \
        check_unread_bytes(&name);                          \
    }                                                       \
    CASE(name##_registers_with_epoll)                       \
    {                                                       \
        check_epoll_entry(&name);                           \
    }

DRIVER(syscall_io_uring, raw_set_up, raw_run)
DRIVER(liburing, library_set_up, library_run)
DRIVER(liburing_with_parameters, library_set_up_with_parameters, library_run)
