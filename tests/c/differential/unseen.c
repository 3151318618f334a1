/* Readers, waiters, writers and closes that the library is not told of. */
#include <aio.h>
#include <dlfcn.h>
#include <sched.h>
#include <sys/mman.h>

#include "remote.h"

RECALL_CASE(unseen_reader_gets_unread_bytes_and_the_lane_returns)
{
    struct pair pair = pair_with_unread();
    unseen_stream_read(&pair.server.in, pair.server.fd, UNREAD);
    finish_fast(&pair);
}

RECALL_CASE(unseen_reader_goes_on_where_a_seen_one_has_stopped)
{
    struct pair pair = pair_with_unread();
    for (int turn = 0; turn < 5; turn++) {
        end_receive(&pair.server, UNREAD / 10);
        unseen_stream_read(&pair.server.in, pair.server.fd, UNREAD / 10);
    }
    finish_fast(&pair);
}

/* A delay of 200 ms for each would run into the limit on hangs. */
RECALL_CASE(unseen_reader_is_not_delayed_for_each_message)
{
    struct pair pair = pair_fast();
    for (int round = 0; round < 10 * BUSY_ROUNDS; round++) {
        end_send(&pair.client, MESSAGE);
        unseen_stream_read(&pair.server.in, pair.server.fd, MESSAGE);
    }
    finish_fast(&pair);
}

RECALL_CASE(unseen_waiter_that_reads_through_libc_is_not_delayed_for_each_message)
{
    struct pair pair = pair_fast();
    for (int round = 0; round < 10 * BUSY_ROUNDS; round++) {
        end_send(&pair.client, MESSAGE);
        CHECK_EQ(unseen_poll(pair.server.fd, POLLIN, -1), POLLIN);
        end_receive(&pair.server, MESSAGE);
    }
    finish_fast(&pair);
}

static void check_backlog_then_end(struct pair *pair, void (*finish)(int fd))
{
    end_receive(&pair->client, UNREAD);
    static char bytes[400 * 1024];
    stream_fill(&pair->client.out, bytes, sizeof bytes);
    pair->client.out.offset += CHECK_OK(send(pair->client.fd, bytes, sizeof bytes, MSG_DONTWAIT));
    finish(pair->client.fd);
    unseen_stream_read(&pair->server.in, pair->server.fd, pair->client.out.offset - pair->server.in.offset);
    CHECK_EQ(unseen_read(pair->server.fd, &(char){0}, 1), 0);
}

static void close_fully(int fd)
{
    CHECK_OK(close(fd));
}

static void close_half(int fd)
{
    CHECK_OK(shutdown(fd, SHUT_WR));
}

RECALL_CASE(unseen_reader_gets_a_backlog_before_the_end)
{
    for (int variant = 0; variant < 6; variant++) {
        struct pair pair = pair_with_unread();
        if (variant / 2 == 1)
            set_option(pair.client.fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, 1024);
        if (variant / 2 == 2)
            set_option(pair.client.fd, SOL_SOCKET, SO_SNDBUF, 16 * 1024);
        check_backlog_then_end(&pair, variant % 2 ? close_fully : close_half);
    }
}

static void read_unread(struct end *end)
{
    end_receive(end, UNREAD);
}

RECALL_CASE(unseen_reader_gets_the_bytes_of_a_process_that_has_exited)
{
    struct remote remote = remote_start(read_unread);
    await_success(remote.process);
    unseen_stream_read(&remote.end.in, remote.end.fd, UNREAD);
    CHECK_EQ(unseen_read(remote.end.fd, &(char){0}, 1), 0);
}

static void await_request(struct aiocb *request)
{
    while (aio_error(request) == EINPROGRESS)
        aio_suspend(&(const struct aiocb *){request}, 1, NULL);
    CHECK_EQ(aio_return(request), request->aio_nbytes);
}

RECALL_CASE(posix_aio_reads_and_writes_in_order)
{
    struct pair pair = pair_with_unread();
    char bytes[UNREAD];
    struct aiocb request = {.aio_fildes = pair.server.fd, .aio_buf = bytes, .aio_nbytes = UNREAD};
    stream_produce(&pair.server.out, bytes, UNREAD);
    CHECK_OK(aio_write(&request));
    await_request(&request);
    end_send(&pair.server, MESSAGE);
    CHECK_OK(aio_read(&request));
    await_request(&request);
    stream_consume(&pair.server.in, bytes, UNREAD);
    finish_on_any_path(&pair);
}

/* The lane is as busy as can be, so that only a check of every send finds the other write. */
static void check_writes_through(void *library)
{
    CHECK(library);
    __typeof__(&write) other_write = dlsym(library, "write");
    for (int connection = 0; connection < (path_expected() == PATH_RDMA ? 2 : 20); connection++) {
        struct pair pair = pair_fast();
        for (int round = 0; round < BUSY_ROUNDS; round++) {
            ping_pong(&pair, 1);
            getppid();
        }
        char byte;
        stream_produce(&pair.client.out, &byte, 1);
        CHECK_EQ(other_write(pair.client.fd, &byte, 1), 1);
        end_send(&pair.client, 1);
        CHECK_CARRIED(pair.client.fd, MESSAGE, MESSAGE);
        finish_on_any_path(&pair);
        pair_close(&pair);
    }
}

RECALL_CASE(write_of_a_deepbind_module_is_not_overtaken)
{
    check_writes_through(dlopen("libm.so.6", RTLD_NOW | RTLD_DEEPBIND));
}

RECALL_CASE(write_through_the_handle_of_libc_is_not_overtaken)
{
    check_writes_through(dlopen("libc.so.6", RTLD_NOW));
}

RECALL_CASE(unseen_write_is_not_overtaken_after_a_pause)
{
    struct pair pair = pair_fast();
    unseen_stream_write(&pair.client.out, pair.client.fd, MESSAGE);
    usleep(SHORT_WAIT_MS * 1000);
    end_send(&pair.client, MESSAGE);
    finish_on_any_path(&pair);
}

RECALL_CASE(unseen_write_comes_after_unread_bytes)
{
    for (int hands_over = 0; hands_over < 2; hands_over++) {
        struct pair pair = pair_with_unread();
        unseen_stream_write(&pair.client.out, pair.client.fd, MESSAGE);
        await_unread(pair.server.fd, UNREAD + MESSAGE);
        char bytes[UNREAD + MESSAGE];
        CHECK_EQ(recv(pair.server.fd, bytes, sizeof bytes, MSG_PEEK), sizeof bytes);
        stream_compare(&pair.server.in, bytes, sizeof bytes);
        if (hands_over) {
            CHECK(fdopen(pair.server.fd, "r"));
            /* The kernel has the later bytes and cannot get the link's, so it must not show a gap. */
            if (path_expected() == PATH_RDMA) {
                CHECK_EQ(unseen_read(pair.server.fd, bytes, sizeof bytes), -ECONNRESET);
                return;
            }
            unseen_stream_read(&pair.server.in, pair.server.fd, UNREAD + MESSAGE);
        }
        finish_on_any_path(&pair);
    }
}

LANE_CASE(unseen_write_of_a_forked_child_is_not_overtaken)
{
    for (int child_lives = 0; child_lives < 2; child_lives++) {
        struct pair pair = pair_fast();
        int go[2], done[2];
        CHECK(pipe(go) == 0 && pipe(done) == 0);
        struct stream *out = shared_memory(sizeof *out);
        pid_t child = IN_CHILD({
            CHECK_EQ(read(go[0], &(char){0}, 1), 1);
            unseen_stream_write(out, pair.client.fd, MESSAGE);
            CHECK_EQ(write(done[1], "", 1), 1);
            if (child_lives)
                CHECK_EQ(read(go[0], &(char){0}, 1), 1);
        });
        pair_warm_up(&pair);
        *out = pair.client.out;
        CHECK(write(go[1], "", 1) == 1 && read(done[0], &(char){0}, 1) == 1);
        if (!child_lives)
            await_success(child);
        pair.client.out = *out;
        end_send(&pair.client, MESSAGE);
        finish_on_any_path(&pair);
        CHECK_EQ(write(go[1], "", 1), 1);
    }
}

static int take_a_turn(void *pointer)
{
    struct pair *pair = pointer;
    end_receive(&pair->server, UNREAD / 2);
    end_send(&pair->server, MESSAGE);
    return 0;
}

RECALL_CASE(child_of_any_clone_shares_the_stream_with_its_parent)
{
    static char stack[1 << 18];
    for (int way = 0; way < 3; way++) {
        struct pair *pair = shared_memory(sizeof *pair);
        *pair = pair_with_unread();
        uint64_t arguments[8] = {[4] = SIGCHLD};
        pid_t child = way == 0   ? clone(take_a_turn, stack + sizeof stack, SIGCHLD, pair)
                      : way == 1 ? syscall(SYS_clone3, arguments, sizeof arguments)
                                 : unseen_call(SYS_clone, SIGCHLD, 0, 0, 0);
        if (CHECK_OK(child) == 0)
            _exit(take_a_turn(pair));
        await_success(child);
        end_send(&pair->server, MESSAGE);
        finish_on_any_path(pair);
    }
}

static void *close_own_copies(void *by_unshare)
{
    if (by_unshare)
        CHECK_OK(unshare(CLONE_FILES));
    CHECK_OK(close_range(3, ~0u, by_unshare ? 0 : CLOSE_RANGE_UNSHARE));
    int file = CHECK_OK(memfd_create("own", 0));
    CHECK_EQ(write(file, "private", 7), 7);
    CHECK_EQ(lseek(file, 0, SEEK_END), 7);
    return NULL;
}

static void check_thread_with_its_own_descriptors(void *by_unshare)
{
    struct pair pair = pair_with_unread();
    pthread_t thread;
    CHECK_EQ(pthread_create(&thread, NULL, close_own_copies, by_unshare), 0);
    join(thread);
    finish_on_any_path(&pair);
}

RECALL_CASE(thread_closes_its_own_copy_of_the_descriptors)
{
    check_thread_with_its_own_descriptors(NULL);
}

RECALL_CASE(thread_unshares_and_then_closes_its_descriptors)
{
    check_thread_with_its_own_descriptors("");
}

static int receive_descriptor(const int channels[2])
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
    struct msghdr header = {.msg_control = control, .msg_controllen = sizeof control};
    CHECK_OK(recvmsg(channels[1], &header, 0));
    return *(int *)CMSG_DATA(CMSG_FIRSTHDR(&header));
}

static void send_descriptor(const int channels[2], int fd)
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof fd)] = {0};
    struct msghdr header = {.msg_control = control, .msg_controllen = sizeof control};
    *CMSG_FIRSTHDR(&header) = (struct cmsghdr){CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(CMSG_FIRSTHDR(&header)), &fd, sizeof fd);
    CHECK_OK(sendmsg(channels[0], &header, 0));
}

enum { WAYS_TO_OPEN = 10 };

/* An empty file, by a different call for each way. */
static int open_by(int way, int spare, const int channels[2])
{
    char name[] = "/tmp/rsrs-unseen-XXXXXX";
    int fd;
    switch (way) {
    case 0: return open("/tmp", O_TMPFILE | O_RDWR, 0600);
    case 1: return memfd_create("file", 0);
    case 2: return fileno(tmpfile());
    case 3: return fd = mkstemp(name), unlink(name), fd;
    case 4: return dup(spare);
    case 5: return fcntl(spare, F_DUPFD, 0);
    case 6: return syscall(SYS_openat, AT_FDCWD, "/tmp", O_TMPFILE | O_RDWR, 0600);
    case 7: return send_descriptor(channels, spare), receive_descriptor(channels);
    case 8: return fd = shm_open(name + 4, O_CREAT | O_RDWR, 0600), shm_unlink(name + 4), fd;
    /* Only the check of each call notices this one. */
    default:
        CHECK(dlopen("libm.so.6", RTLD_NOW | RTLD_DEEPBIND));
        return unseen_call(SYS_memfd_create, (long)"file", 0, 0, 0);
    }
}

RECALL_CASE(file_that_takes_the_number_after_an_unseen_close_is_a_file)
{
    int channels[2];
    CHECK_OK(socketpair(AF_UNIX, SOCK_DGRAM, 0, channels));
    for (int way = 0; way < WAYS_TO_OPEN; way++) {
        int spare = CHECK_OK(memfd_create("spare", 0));
        struct pair pair = pair_with_unread();
        while (CHECK_OK(dup(spare)) < pair.server.fd) {
        }
        unseen_close(pair.server.fd);
        int file = CHECK_OK(open_by(way, spare, channels));
        CHECK_EQ(file, pair.server.fd);
        CHECK_EQ(read(file, &(char){0}, 1), 0);
        CHECK_EQ(write(file, "private", 7), 7);
        CHECK_EQ(lseek(file, 0, SEEK_END), 7);
        end_receive(&pair.client, UNREAD);
        CHECK_ERRNO(read(pair.client.fd, &(char){0}, 1), ECONNRESET);
    }
}

RECALL_CASE(recall_never_goes_to_the_socket_that_has_taken_the_number)
{
    int others[2];
    struct pair pair = pair_with_unread();
    end_receive(&pair.client, UNREAD);
    CHECK_OK(socketpair(AF_UNIX, SOCK_STREAM, 0, others));
    CHECK_EQ(unseen_call(SYS_dup3, others[0], pair.client.fd, 0, 0), pair.client.fd);
    /* Long enough for a timed recall. */
    CHECK_EQ(unseen_poll(others[1], POLLIN, 500), 0);
    end_receive(&pair.server, UNREAD);
    expect_end_of_file(pair.server.fd);
}
