/* Readers, holders and ends that the library is not told of, against the server of answering.c. */
#include <dlfcn.h>
#include <fcntl.h>
#include <liburing.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <sched.h>
#include <spawn.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "answering.h"
#include "support/unseen.h"

#define REMOTE_CASE(name) TAGGED_CASE(name, "on-request two-hosts")

enum { NOBODY = 65534 };

static pid_t start(void (*body)(struct end *), struct end *end)
{
    pid_t child = CHECK_OK(fork());
    if (child == 0) {
        body(end);
        _exit(EXIT_SUCCESS);
    }
    return child;
}

/* Reads what is unread, asks for a last reply, and reads to the end, all past the hooks. */
static void finish_unseen(struct end *end, size_t unread)
{
    unseen_stream_read(&end->in, end->fd, unread);
    CHECK_EQ(unseen_write(end->fd, &(char){SEND_LAST_REPLY}, 1), 1);
    unseen_stream_read(&end->in, end->fd, REPLY);
    CHECK_EQ(unseen_read(end->fd, &(char){0}, 1), 0);
}

static void finish(struct end *end, size_t unread)
{
    ask(end, SEND_LAST_REPLY);
    end_receive(end, unread + REPLY);
    CHECK_EQ(read(end->fd, &(char){0}, 1), 0);
}

/* successor FD OFFSET LENGTH: reads so much of the replies. With zero, it writes first and reads all. */
ROLE(successor)
{
    struct end end = {.fd = atoi(arguments[0]), .in = {REPLY_KEY, atoll(arguments[1])}};
    size_t length = atoi(arguments[2]);
    CHECK(!path_library_loaded());
    if (length != 0)
        end_receive(&end, length);
    else
        finish(&end, REPLY);
}

/* The shell command that runs a successor without the library. */
static char *successor(const struct end *end, int fd, size_t length)
{
    char *command;
    CHECK_OK(unsetenv("LD_PRELOAD"));
    CHECK_OK(asprintf(&command, "exec %s --role successor %d %llu %zu <&%d", own_program(), fd,
                      (unsigned long long)end->in.offset, length, end->fd));
    return command;
}

static void become_successor(struct end *end)
{
    CHECK_OK(execl("/bin/sh", "sh", "-c", successor(end, end->fd, 0), NULL));
}

REMOTE_CASE(inline_read_gets_the_reply)
{
    struct end end = end_with_unread_reply();
    finish_unseen(&end, REPLY);
}

REMOTE_CASE(module_that_binds_to_libc_goes_on_with_the_connection)
{
    struct end end = end_with_unread_reply();
    void *libc = dlopen("libc.so.6", RTLD_NOW | RTLD_DEEPBIND);
    __typeof__(&recv) own_recv = dlsym(libc, "recv");
    __typeof__(&write) own_write = dlsym(libc, "write");
    for (int round = 0; round < 100; round++) {
        char bytes[REPLY];
        CHECK_EQ(own_recv(end.fd, bytes, REPLY, MSG_WAITALL), REPLY);
        stream_consume(&end.in, bytes, REPLY);
        CHECK_EQ((round % 2 ? own_write : write)(end.fd, &(char){SEND_REPLY}, 1), 1);
    }
    finish(&end, REPLY);
}

static int read_reply(void *end)
{
    end_receive(end, REPLY);
    return 0;
}

REMOTE_CASE(child_of_clone_takes_the_reply_from_its_parent)
{
    static char stack[1 << 18];
    struct end end = end_with_unread_reply();
    await_success(CHECK_OK(clone(read_reply, stack + sizeof stack, SIGCHLD, &end)));
    end.in.offset += REPLY;
    finish(&end, 0);
}

static int shared_set;

static void add_to_shared_set(struct end *end)
{
    CHECK_OK(epoll_ctl(shared_set, EPOLL_CTL_ADD, end->fd, &(struct epoll_event){EPOLLIN, {.u64 = 7}}));
}

REMOTE_CASE(parent_hears_of_a_reply_through_its_childs_registration)
{
    struct epoll_event event;
    shared_set = CHECK_OK(epoll_create1(0));
    struct end end = end_with_unread_reply();
    await_success(start(add_to_shared_set, &end));
    CHECK_EQ(epoll_wait(shared_set, &event, 1, -1), 1);
    CHECK_EQ(event.data.u64, 7);
    finish(&end, REPLY);
}

REMOTE_CASE(program_of_a_forked_child_gets_the_socket_by_number)
{
    struct end end = end_with_unread_reply();
    await_success(start(become_successor, &end));
}

REMOTE_CASE(spawned_program_outlives_its_parents_descriptor)
{
    struct end end = end_with_unread_reply();
    char *arguments[] = {"sh", "-c", successor(&end, end.fd, 0), NULL};
    pid_t child;
    CHECK_EQ(posix_spawn(&child, "/bin/sh", NULL, NULL, arguments, environ), 0);
    CHECK_OK(close(end.fd));
    await_success(child);
}

REMOTE_CASE(command_of_system_reads_a_part_and_leaves_the_rest)
{
    struct end end = end_with_unread_reply();
    CHECK_EQ(system(successor(&end, STDIN_FILENO, REPLY / 2)), 0);
    end.in.offset += REPLY / 2;
    finish(&end, REPLY / 2);
}

REMOTE_CASE(program_in_another_network_namespace_gets_the_reply)
{
    struct end end = end_with_unread_reply();
    CHECK_OK(unshare(CLONE_NEWNET));
    become_successor(&end);
}

REMOTE_CASE(file_takes_the_number_after_an_inline_close)
{
    struct end end = connect_to_peer(0);
    warm_up(&end);
    ask(&end, TAKE_UPLOAD);
    end_send(&end, UPLOAD);
    unseen_close(end.fd);
    CHECK_EQ(open("/tmp", O_TMPFILE | O_RDWR, 0600), end.fd);
    CHECK_EQ(write(end.fd, "private", 7), 7);
    CHECK_EQ(lseek(end.fd, 0, SEEK_END), 7);
    struct end other = connect_to_peer(0);
    ask(&other, AWAIT_UPLOAD);
    CHECK_EQ(read(other.fd, &(char){0}, 1), 1);
}

REMOTE_CASE(peer_that_is_killed_with_a_request_unread_gives_an_error)
{
    struct end end = connect_to_peer(0);
    int error = 0;
    warm_up(&end);
    CHECK_EQ(write(end.fd, (char[]){BE_KILLED, ECHO_BYTE}, 2), 2);
    struct pollfd entry = {.fd = end.fd};
    CHECK_EQ(poll(&entry, 1, -1), 1);
    CHECK_EQ(entry.revents, POLLERR | POLLHUP);
    CHECK_OK(getsockopt(end.fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error}));
    CHECK_EQ(error, ECONNRESET);
}

REMOTE_CASE(peer_that_a_signal_ends_while_idle_gives_an_end_of_file)
{
    struct end end = connect_to_peer(0);
    warm_up(&end);
    ask(&end, BE_TERMINATED_WHEN_IDLE);
    CHECK_EQ(read(end.fd, &(char){0}, 1), 0);
}

REMOTE_CASE(hand_over_needs_no_new_process)
{
    struct end end = end_with_unread_reply();
    CHECK_OK(setrlimit(RLIMIT_NPROC, &(struct rlimit){0, 0}));
    CHECK_OK(setuid(NOBODY));
    CHECK(fdopen(end.fd, "r"));
    finish_unseen(&end, REPLY);
}

REMOTE_CASE(hand_over_gives_a_supervisor_no_child)
{
    CHECK_OK(prctl(PR_SET_CHILD_SUBREAPER, 1));
    struct end end = end_with_unread_reply();
    CHECK(fdopen(end.fd, "r"));
    CHECK_ERRNO(waitpid(-1, NULL, WNOHANG | __WALL), ECHILD);
    finish_unseen(&end, REPLY);
}

static void upload_and_exit(struct end *end)
{
    *end = end_with_unread_reply();
    CHECK_EQ(getpid(), 1);
    CHECK(fdopen(end->fd, "r"));
    unseen_stream_read(&end->in, end->fd, REPLY);
    ask(end, TAKE_UPLOAD);
    end_send(end, UPLOAD);
}

REMOTE_CASE(upload_outlives_its_container)
{
    struct end end;
    CHECK_OK(unshare(CLONE_NEWPID));
    await_success(start(upload_and_exit, &end));
    end = connect_to_peer(0);
    ask(&end, AWAIT_UPLOAD);
    CHECK_EQ(read(end.fd, &(char){0}, 1), 1);
}

REMOTE_CASE(passed_descriptor_has_the_real_addresses)
{
    struct end end = end_with_unread_reply();
    struct sockaddr_storage before = {0}, after = {0};
    int channels[2];
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof end.fd)] = {0};
    struct msghdr header = {.msg_control = control, .msg_controllen = sizeof control};
    CHECK_OK(getpeername(end.fd, (void *)&before, &(socklen_t){sizeof before}));
    CHECK_OK(socketpair(AF_UNIX, SOCK_DGRAM, 0, channels));
    *CMSG_FIRSTHDR(&header) = (struct cmsghdr){CMSG_LEN(sizeof end.fd), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(CMSG_FIRSTHDR(&header)), &end.fd, sizeof end.fd);
    CHECK_OK(sendmsg(channels[0], &header, 0));
    CHECK_OK(close(end.fd));
    CHECK_EQ(unseen_call(SYS_recvmsg, channels[1], (long)&header, 0, 0), 0);
    memcpy(&end.fd, CMSG_DATA(CMSG_FIRSTHDR(&header)), sizeof end.fd);
    CHECK_EQ(unseen_call(SYS_getpeername, end.fd, (long)&after, (long)&(socklen_t){sizeof after}, 0), 0);
    CHECK_EQ(memcmp(&before, &after, sizeof before), 0);
    finish_unseen(&end, REPLY);
}

static void finish_in_a_sandbox(struct end *end)
{
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_read, 3, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_write, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    char bytes[REPLY];
    CHECK_OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    CHECK_OK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){6, rules}));
    CHECK_EQ(read(end->fd, bytes, REPLY), REPLY);
    stream_consume(&end->in, bytes, REPLY);
}

static void check_worker_reads_the_reply(void (*worker)(struct end *))
{
    struct end end = end_with_unread_reply();
    await_success(start(worker, &end));
    end.in.offset += REPLY;
    finish(&end, 0);
}

REMOTE_CASE(forked_worker_reads_the_reply_in_a_sandbox)
{
    check_worker_reads_the_reply(finish_in_a_sandbox);
}

static void receive_through_io_uring(struct end *end)
{
    struct io_uring ring;
    struct io_uring_cqe *completion;
    char bytes[REPLY];
    CHECK_EQ(io_uring_queue_init(4, &ring, 0), 0);
    io_uring_prep_recv(io_uring_get_sqe(&ring), end->fd, bytes, REPLY, MSG_WAITALL);
    CHECK_EQ(io_uring_submit(&ring), 1);
    CHECK_EQ(io_uring_wait_cqe(&ring, &completion), 0);
    CHECK_EQ(completion->res, REPLY);
    stream_consume(&end->in, bytes, REPLY);
}

REMOTE_CASE(forked_worker_reads_the_reply_through_io_uring)
{
    check_worker_reads_the_reply(receive_through_io_uring);
}

static void *close_own_copies(void *unused)
{
    CHECK_OK(close_range(3, ~0u, CLOSE_RANGE_UNSHARE));
    return unused;
}

REMOTE_CASE(thread_with_its_own_descriptors_leaves_the_reply)
{
    struct end end = end_with_unread_reply();
    pthread_t thread;
    CHECK_EQ(pthread_create(&thread, NULL, close_own_copies, NULL), 0);
    CHECK_EQ(pthread_join(thread, NULL), 0);
    finish(&end, REPLY);
}

/* For a server with small buffers. */
TAGGED_CASE(small_buffers_bound_what_a_send_accepts, "on-request")
{
    static char bytes[16 * 1024];
    struct end end = connect_to_peer(4096);
    ssize_t accepted = 0;
    warm_up(&end);
    ask(&end, STOP_READING);
    for (ssize_t count; (count = send(end.fd, bytes, sizeof bytes, MSG_DONTWAIT)) > 0;)
        accepted += count;
    CHECK_EQ(errno, EAGAIN);
    CHECK_LE(accepted, 64 * 1024);
}

/* until_stalled: plays ping-pong, and prints the time of the last reply that has come. */
ROLE(until_stalled)
{
    struct end end = connect_to_peer(0);
    struct timeval patience = {.tv_sec = 3};
    struct timespec last;
    warm_up(&end);
    CHECK_OK(setsockopt(end.fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience));
    setlinebuf(stdout);
    puts("fast");
    do {
        CHECK_OK(clock_gettime(CLOCK_REALTIME, &last));
        ask(&end, ECHO_BYTE);
    } while (read(end.fd, &(char){0}, 1) == 1);
    CHECK_EQ(errno, EAGAIN);
    printf("stalled at %ld.%09ld\n", (long)last.tv_sec, last.tv_nsec);
}
