/* io_uring reaches sockets behind libc's back. Only those that it does reach may leave the fast path. */
#include <liburing.h>
#include <sys/mman.h>

#include "epoll_set.h"
#include "support/unseen.h"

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

static int library_result(void)
{
    struct io_uring_cqe *completion;
    CHECK_EQ(io_uring_wait_cqe(&library_ring, &completion), 0);
    int result = completion->res;
    io_uring_cqe_seen(&library_ring, completion);
    return result;
}

/* With SQPOLL the count can include the last request, until the kernel's thread has moved the head past it. */
static int library_run(const struct io_uring_sqe *request)
{
    *io_uring_get_sqe(&library_ring) = *request;
    CHECK_GE(io_uring_submit(&library_ring), 1);
    return library_result();
}

static int library_run_and_wait(const struct io_uring_sqe *request)
{
    *io_uring_get_sqe(&library_ring) = *request;
    CHECK_GE(io_uring_submit_and_wait(&library_ring, 1), 1);
    return library_result();
}

static void polled_set_up(void)
{
    CHECK_EQ(io_uring_queue_init(RING_ENTRIES, &library_ring, IORING_SETUP_SQPOLL), 0);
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
static int raw_run_again(bool is_inline)
{
    struct io_uring_cqe *completions = (void *)(raw.queues + raw.layout.cq_off.cqes);
    __atomic_store_n((unsigned *)(raw.queues + raw.layout.sq_off.tail), raw.done + 1,
                     __ATOMIC_RELEASE);
    CHECK_EQ(is_inline ? unseen_call(SYS_io_uring_enter, raw.fd, 1, 0, 0)
                       : syscall(SYS_io_uring_enter, raw.fd, 1, 0, 0, NULL, 0),
             1);
    CHECK_OK(syscall(SYS_io_uring_enter, raw.fd, 0, 1, IORING_ENTER_GETEVENTS, NULL, 0));
    int result = completions[raw.done++ % raw.layout.cq_entries].res;
    __atomic_store_n((unsigned *)(raw.queues + raw.layout.cq_off.head), raw.done, __ATOMIC_RELEASE);
    return result;
}

static int raw_run(const struct io_uring_sqe *request)
{
    raw.requests[0] = *request;
    return raw_run_again(false);
}

static int inline_run(const struct io_uring_sqe *request)
{
    raw.requests[0] = *request;
    return raw_run_again(true);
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

static int ring_control(const struct driver *driver, int set, int operation, int fd,
                        uint32_t events)
{
    struct epoll_event event = {events, {.fd = fd}};
    struct io_uring_sqe request = {0};
    io_uring_prep_epoll_ctl(&request, set, fd, operation, &event);
    return driver->run(&request);
}

static void serve_through_epoll(struct pair *pair, int set)
{
    for (int round = 0; round < BUSY_ROUNDS; round++) {
        AWAIT_EVENT(set, pair->server.fd, EPOLLIN);
        end_send(&pair->server, MESSAGE);
        pair_drain(pair);
        end_send(&pair->client, MESSAGE);
    }
}

/* As libuv does: the entry is made through the ring, and the wait is a plain epoll_wait. */
static void check_epoll_entry(const struct driver *driver, void (*finish)(struct pair *))
{
    struct pair pair = pair_with_unread();
    driver->set_up();
    int fd = pair.server.fd, set = CHECK_OK(epoll_create1(0));
    CHECK_EQ(ring_control(driver, set, EPOLL_CTL_MOD, fd, EPOLLIN), -ENOENT);
    CHECK_EQ(ring_control(driver, set, EPOLL_CTL_ADD, fd, EPOLLIN), 0);
    EXPECT_EVENT(set, fd, EPOLLIN);
    serve_through_epoll(&pair, set);

    CHECK_EQ(ring_control(driver, set, EPOLL_CTL_ADD, fd, EPOLLOUT), -EEXIST);
    AWAIT_EVENT(set, fd, EPOLLIN);
    CHECK_EQ(ring_control(driver, set, EPOLL_CTL_MOD, fd, EPOLLOUT), 0);
    EXPECT_EVENT(set, fd, EPOLLOUT);
    CHECK_EQ(ring_control(driver, set, EPOLL_CTL_DEL, fd, 0), 0);
    CHECK_EQ(ring_control(driver, set, EPOLL_CTL_DEL, fd, 0), -ENOENT);
    EXPECT_NO_EVENT(set);
    CHECK_ERRNO(epoll_ctl(set, EPOLL_CTL_DEL, fd, NULL), ENOENT);
    finish(&pair);
}

/* Neither a ring for files nor one that serves another socket concerns this connection. */
static void check_bystander(const struct driver *driver)
{
    struct pair bystander = pair_with_unread(), pair = pair_with_unread();
    driver->set_up();
    char byte;
    struct io_uring_sqe request = {0};
    io_uring_prep_read(&request, CHECK_OK(open("/dev/zero", O_RDONLY)), &byte, 1, 0);
    CHECK_EQ(driver->run(&request), 1);
    ring_receive(driver, &pair.server, UNREAD);
    finish_fast(&bystander);
    pair_fast();
}

static void check_close(const struct driver *driver)
{
    struct pair pair = pair_fast();
    leave_unread(&pair.server, &pair.client, UNREAD);
    driver->set_up();
    struct io_uring_sqe request = {0};
    io_uring_prep_close(&request, pair.server.fd);
    CHECK_EQ(driver->run(&request), 0);
    unseen_stream_read(&pair.client.in, pair.client.fd, UNREAD);
    expect_end_of_file(pair.client.fd);
}

static void check_splice(const struct driver *driver)
{
    struct pair pair = pair_with_unread();
    driver->set_up();
    int ends[2];
    CHECK_OK(pipe(ends));
    set_nonblocking(pair.server.fd, true);
    struct io_uring_sqe request = {0};
    io_uring_prep_splice(&request, pair.server.fd, -1, ends[1], -1, UNREAD, 0);
    CHECK_EQ(driver->run(&request), UNREAD);
    stream_read(&pair.server.in, ends[0], UNREAD);
    finish_on_any_path(&pair);
}

#define DRIVER(name, set_up, run, finish)            \
    static const struct driver name = {set_up, run}; \
    CASE(name##_set_up_before_the_connection)        \
    {                                                \
        check_ring_first(&name);                     \
    }                                                \
    CASE(name##_set_up_after_the_promotion)          \
    {                                                \
        check_connection_first(&name);               \
    }                                                \
    CASE(name##_reads_unread_bytes)                  \
    {                                                \
        check_unread_bytes(&name);                   \
    }                                                \
    CASE(name##_registers_with_epoll)                \
    {                                                \
        check_epoll_entry(&name, finish);            \
    }                                                \
    CASE(name##_closes_the_socket)                   \
    {                                                \
        check_close(&name);                          \
    }                                                \
    CASE(name##_splices_from_the_socket)             \
    {                                                \
        check_splice(&name);                         \
    }

DRIVER(syscall_io_uring, raw_set_up, raw_run, finish_fast)
DRIVER(liburing, library_set_up, library_run, finish_fast)
DRIVER(liburing_with_parameters, library_set_up_with_parameters, library_run_and_wait, finish_fast)
DRIVER(liburing_with_sqpoll, polled_set_up, library_run, finish_on_any_path)

CASE(syscall_io_uring_leaves_other_sockets_fast)
{
    check_bystander(&syscall_io_uring);
}

CASE(liburing_leaves_other_sockets_fast)
{
    check_bystander(&liburing);
}

CASE(io_uring_whose_set_up_fails)
{
    struct pair pair = pair_with_unread();
    CHECK_ERRNO(syscall(SYS_io_uring_setup, 0, &(struct io_uring_params){0}), EINVAL);
    CHECK_EQ(io_uring_queue_init(0, &library_ring, 0), -EINVAL);
    finish_fast(&pair);
}

LANE_CASE(io_uring_entered_inline_keeps_sends_in_order)
{
    const struct driver driver = {raw_set_up, inline_run};
    driver.set_up();
    struct pair pair = pair_fast();
    /* Uses up the checks that a send makes in any case. */
    ping_pong(&pair, BUSY_ROUNDS);
    uint64_t sent = path_fast_sent(pair.server.fd);
    for (int round = 0; round < 100; round++) {
        ring_send(&driver, &pair.server);
        end_send(&pair.server, MESSAGE);
    }
    CHECK_EQ(path_fast_sent(pair.server.fd), sent);
    finish_on_any_path(&pair);
}

/* Each request must get the result that it has at its place in the batch. */
CASE(io_uring_batch_of_epoll_changes)
{
    struct pair pair = pair_with_unread();
    library_set_up();
    int fd = pair.server.fd, set = set_with(fd, EPOLLOUT);
    struct epoll_event event = {EPOLLIN, {.fd = fd}};
    int operations[] = {EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, EPOLL_CTL_ADD};
    int results[] = {-EEXIST, 0, -ENOENT, 0};
    for (size_t index = 0; index < COUNT(operations); index++)
        io_uring_prep_epoll_ctl(io_uring_get_sqe(&library_ring), set, fd, operations[index], &event);
    CHECK_EQ(io_uring_submit(&library_ring), COUNT(operations));
    for (size_t index = 0; index < COUNT(results); index++)
        CHECK_EQ(library_result(), results[index]);
    EXPECT_EVENT(set, fd, EPOLLIN);
    finish_fast(&pair);
}

CASE(io_uring_epoll_change_behind_a_failed_link)
{
    struct pair pair = pair_with_unread();
    library_set_up();
    int fd = pair.server.fd, set = set_with(fd, EPOLLIN);
    struct io_uring_sqe *first = io_uring_get_sqe(&library_ring);
    io_uring_prep_read(first, -1, NULL, 0, 0);
    first->flags = IOSQE_IO_LINK;
    io_uring_prep_epoll_ctl(io_uring_get_sqe(&library_ring), set, fd, EPOLL_CTL_DEL, NULL);
    CHECK_EQ(io_uring_submit(&library_ring), 2);
    CHECK_EQ(library_result(), -EBADF);
    CHECK_EQ(library_result(), -ECANCELED);
    EXPECT_EVENT(set, fd, EPOLLIN);
    finish_on_any_path(&pair);
}

CASE(io_uring_request_submitted_twice)
{
    struct pair pair = pair_with_unread();
    raw_set_up();
    int fd = pair.server.fd, set = set_with(fd, EPOLLIN);
    CHECK_EQ(ring_control(&syscall_io_uring, set, EPOLL_CTL_DEL, fd, 0), 0);
    control(set, EPOLL_CTL_ADD, fd, EPOLLIN);
    CHECK_EQ(raw_run_again(false), 0);
    EXPECT_NO_EVENT(set);
    finish_fast(&pair);
}

static void check_registered(const struct driver *driver, void (*add)(int fd))
{
    struct pair pair = pair_with_unread();
    driver->set_up();
    add(pair.server.fd);
    char buffer[UNREAD];
    struct io_uring_sqe request = {0};
    io_uring_prep_recv(&request, 0, buffer, sizeof buffer, MSG_DONTWAIT);
    request.flags = IOSQE_FIXED_FILE;
    CHECK_EQ(driver->run(&request), sizeof buffer);
    stream_consume(&pair.server.in, buffer, sizeof buffer);
    finish_on_any_path(&pair);
}

static void register_by_syscall(int fd)
{
    CHECK_OK(syscall(SYS_io_uring_register, raw.fd, IORING_REGISTER_FILES, &fd, 1));
}

static void update_by_syscall(int fd)
{
    register_by_syscall(-1);
    struct io_uring_rsrc_update2 update = {.data = (uintptr_t)&fd, .nr = 1};
    CHECK_OK(syscall(SYS_io_uring_register, raw.fd, IORING_REGISTER_FILES_UPDATE2, &update,
                     sizeof update));
}

static void update_by_liburing(int fd)
{
    CHECK_EQ(io_uring_register_files(&library_ring, (int[]){-1}, 1), 0);
    CHECK_EQ(io_uring_register_files_update(&library_ring, 0, &fd, 1), 1);
}

static void update_by_request(int fd)
{
    CHECK_EQ(io_uring_register_files(&library_ring, (int[]){-1}, 1), 0);
    struct io_uring_sqe request = {0};
    io_uring_prep_files_update(&request, &fd, 1, 0);
    CHECK_EQ(library_run(&request), 1);
}

CASE(io_uring_file_registered_by_syscall)
{
    check_registered(&syscall_io_uring, register_by_syscall);
}

CASE(io_uring_file_updated_by_syscall)
{
    check_registered(&syscall_io_uring, update_by_syscall);
}

CASE(io_uring_file_updated_by_liburing)
{
    check_registered(&liburing, update_by_liburing);
}

CASE(io_uring_file_updated_by_a_request)
{
    check_registered(&liburing, update_by_request);
}

CASE(io_uring_entered_through_a_duplicate)
{
    struct pair pair = pair_with_unread();
    raw_set_up();
    raw.fd = CHECK_OK(dup(raw.fd));
    ring_receive(&syscall_io_uring, &pair.server, UNREAD);
    mix_ring_and_plain_calls(&syscall_io_uring, &pair);
}

/* A ring keeps its registered files open until its last mapping has gone. */
CASE(io_uring_ends_with_its_descriptor)
{
    struct pair pair = pair_fast();
    library_set_up();
    update_by_liburing(pair.server.fd);
    CHECK_OK(close(pair.server.fd));
    io_uring_queue_exit(&library_ring);
    CHECK(poll_one(pair.client.fd, POLLIN, LONG_WAIT_MS) & POLLIN);
    expect_end_of_file(pair.client.fd);
}

CASE(io_uring_ends_when_its_descriptor_is_replaced)
{
    struct pair pair = pair_fast();
    library_set_up();
    update_by_liburing(pair.server.fd);
    CHECK_OK(close(pair.server.fd));
    CHECK_OK(dup2(STDERR_FILENO, library_ring.ring_fd));
    CHECK_OK(munmap(library_ring.sq.sqes, 1));
    CHECK_OK(munmap(library_ring.sq.ring_ptr, library_ring.sq.ring_sz));
    CHECK(poll_one(pair.client.fd, POLLIN, LONG_WAIT_MS) & POLLIN);
    expect_end_of_file(pair.client.fd);
}

/* We cannot read such a submission, so the bytes must be in the kernel before it. */
CASE(io_uring_entered_through_a_duplicate_finds_unread_bytes_at_once)
{
    struct pair pair = pair_with_unread();
    raw_set_up();
    raw.fd = CHECK_OK(dup(raw.fd));
    char buffer[UNREAD];
    struct io_uring_sqe request = {0};
    io_uring_prep_recv(&request, pair.server.fd, buffer, sizeof buffer, MSG_DONTWAIT);
    CHECK_EQ(syscall_io_uring.run(&request), sizeof buffer);
    stream_consume(&pair.server.in, buffer, sizeof buffer);
}

CASE(io_uring_passes_a_socket_on)
{
    struct pair pair = pair_with_unread();
    int channel[2];
    CHECK_OK(socketpair(AF_UNIX, SOCK_STREAM, 0, channel));
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {0};
    struct msghdr message = {
        .msg_iov = &(struct iovec){&(char){0}, 1}, .msg_iovlen = 1,
        .msg_control = control, .msg_controllen = sizeof control,
    };
    struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
    *rights = (struct cmsghdr){CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(rights), &pair.server.fd, sizeof(int));
    library_set_up();
    struct io_uring_sqe request = {0};
    io_uring_prep_sendmsg(&request, channel[0], &message, 0);
    CHECK_EQ(library_run(&request), 1);
    CHECK_OK(close(pair.server.fd));
    CHECK_EQ(recvmsg(channel[1], &message, 0), 1);
    memcpy(&pair.server.fd, CMSG_DATA(rights), sizeof(int));
    end_receive(&pair.server, UNREAD);
    end_receive(&pair.client, pair.server.out.offset - pair.client.in.offset);
    CHECK_OK(close(pair.server.fd));
    expect_end_of_file(pair.client.fd);
}
