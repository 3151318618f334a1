/* No memory, no new threads, no /proc, and system calls that are refused. */
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <sched.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/param.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common.h"
#include "stepper.h"

enum { ANY = -1, MANY_SOCKETS = 4000, PAGE = 4096 };

/* Like a container's filter, which the library has not seen being installed. */
static void refuse(int call, int first_argument, int error)
{
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ, call, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[0])),
        BPF_JUMP(BPF_JMP | BPF_JEQ, first_argument, 0, first_argument != ANY),
        BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | error),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
    };
    int (*unseen_prctl)(int, ...) = unhooked("prctl");
    CHECK_OK(unseen_prctl(PR_SET_NO_NEW_PRIVS, 1L, 0L, 0L, 0L));
    CHECK_OK(unseen_prctl(PR_SET_SECCOMP, (long)SECCOMP_MODE_FILTER,
                          &(struct sock_fprog){sizeof rules / sizeof *rules, rules}));
}

static void check_stays_on_tcp(void)
{
    struct pair pair = pair_connect();
    chatter(&pair, BUSY_ROUNDS);
    /* The end that waits at the rendezvous sees only that the other does not join it. */
    bool is_clients_lack = strcmp(path_info(pair.client.fd).reason, "no-resources") == 0;
    if (path_expected() == PATH_SHM)
        CHECK_REASON(is_clients_lack ? pair.client.fd : pair.server.fd, "no-resources");
    for (int fd = pair.client.fd; fd <= pair.server.fd; fd++)
        CHECK_NE(strcmp(path_info(fd).reason, "untrusted-peer"), 0);
    pair_close(&pair);
}

TAGGED_CASE(memfd_create_is_refused, "starving")
{
    refuse(SYS_memfd_create, ANY, EPERM);
    check_stays_on_tcp();
}

TAGGED_CASE(netlink_is_refused, "starving")
{
    refuse(SYS_socket, AF_NETLINK, EACCES);
    check_stays_on_tcp();
}

TAGGED_CASE(unix_sockets_are_refused, "starving")
{
    refuse(SYS_socket, AF_UNIX, EACCES);
    refuse(SYS_socketpair, AF_UNIX, EACCES);
    check_stays_on_tcp();
}

TAGGED_CASE(files_may_not_grow, "starving")
{
    limit_resource(RLIMIT_FSIZE, 0);
    check_stays_on_tcp();
}

static void refuse_threads_and_processes(void)
{
    refuse(SYS_clone, ANY, EAGAIN);
    refuse(SYS_clone3, ANY, EAGAIN);
}

TAGGED_CASE(no_new_threads, "starving")
{
    refuse_threads_and_processes();
    struct pair pair = pair_connect();
    chatter(&pair, BUSY_ROUNDS);
    CHECK_EQ(path_fast_sent(pair.client.fd), 0);
    if (path_expected() == PATH_RDMA)
        CHECK_REASON(pair.client.fd, "no-resources");
}

TAGGED_CASE(hand_over_without_new_tasks_leaves_no_gap, "starving")
{
    struct pair pair = pair_fast();
    leave_unread(&pair.client, &pair.server, PING);
    refuse_threads_and_processes();
    FILE *input = fdopen(pair.server.fd, "r");
    CHECK(input != NULL);
    char bytes[2 * PING];
    stream_produce(&pair.client.out, bytes, PING);
    send(pair.client.fd, bytes, PING, MSG_NOSIGNAL);
    CHECK_EQ(fread(bytes, 1, PING, input), PING);
    stream_consume(&pair.server.in, bytes, PING);
}

static void use_up_address_space(void)
{
    volatile char stack[1 << 20];
    for (size_t at = 0; at < sizeof stack; at += PAGE)
        stack[at] = 0;
    limit_resource(RLIMIT_AS, 1ULL << 30);
    for (size_t size = 1 << 30; size >= PAGE; size /= 2)
        while (mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED)
            ;
}

TAGGED_CASE(no_memory_keeps_a_connection_on_tcp, "starving")
{
    test_address();
    use_up_address_space();
    check_stays_on_tcp();
}

TAGGED_CASE(no_memory_for_sockets_waits_and_a_fork, "starving")
{
    static struct pollfd polled[MANY_SOCKETS];
    struct rlimit limit;
    CHECK_OK(getrlimit(RLIMIT_NOFILE, &limit));
    limit_resource(RLIMIT_NOFILE, limit.rlim_max);
    size_t count = MIN(MANY_SOCKETS, limit.rlim_max - 64);
    struct pair pair = pair_fast();
    leave_unread(&pair.client, &pair.server, 2 * PING);
    use_up_address_space();

    int set = CHECK_OK(epoll_create1(0));
    for (size_t i = 0; i < count; i++) {
        polled[i] = (struct pollfd){i == 0 ? pair.server.fd : test_socket(0), POLLIN, 0};
        CHECK_OK(epoll_ctl(set, EPOLL_CTL_ADD, polled[i].fd, &(struct epoll_event){.events = EPOLLIN}));
    }
    /* An unconnected socket reports a hang-up. */
    CHECK_EQ(poll(polled, count, -1), count);
    CHECK_EQ(epoll_wait(set, &(struct epoll_event){0}, 1, -1), 1);

    pid_t child = CHECK_OK(fork());
    if (child == 0) {
        end_receive(&pair.server, PING);
        _exit(EXIT_SUCCESS);
    }
    await_success(child);
    pair.server.in.offset += PING;
    pair_drain(&pair);
    chatter(&pair, BUSY_ROUNDS);
    struct pair late = pair_connect();
    chatter(&late, BUSY_ROUNDS);
}

static void cover_with_empty_folder(const char *folder)
{
    CHECK_OK(unshare(CLONE_NEWNS));
    CHECK_OK(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL));
    CHECK_OK(mount("none", folder, "tmpfs", 0, NULL));
}

ROOT_CASE(no_proc)
{
    cover_with_empty_folder("/proc");
    struct pair pair = pair_fast();
    leave_unread(&pair.client, &pair.server, PING);

    /* The kernel stops at the end of its table, so this common mistake does no harm. */
    char *pages = shared_memory(2 * PAGE);
    CHECK_OK(mprotect(pages + PAGE, PAGE, PROT_NONE));
    fd_set *readable = (fd_set *)(pages + PAGE) - 1;
    FD_SET(pair.server.fd, readable);
    CHECK_EQ(select(1 << 20, readable, NULL, NULL, NULL), 1);
}

/* The case only fakes the sysctl with a file, in a mount namespace of its own. */
ROOT_CASE(lane_is_paid_for_at_once_without_overcommit)
{
    cover_with_empty_folder("/proc/sys/vm");
    int mode = CHECK_OK(open("/proc/sys/vm/overcommit_memory", O_WRONLY | O_CREAT | O_EXCL, 0644));
    CHECK_EQ(write(mode, "2\n", 2), 2);
    pair_fast();
    char path[128];
    struct stat file;
    snprintf(path, sizeof path, "/proc/self/map_files/%s", find_segment(0).range);
    CHECK_OK(stat(path, &file));
    CHECK_GE(file.st_blocks * 512, file.st_size);
}

/* A system call that only the library makes, and that can fail. */
static bool is_set_up_call(long call)
{
    static const long calls[] = {
        SYS_socket,  SYS_socketpair, SYS_connect,    SYS_bind,        SYS_listen,       SYS_accept4,
        SYS_sendmsg, SYS_getsockopt, SYS_setsockopt, SYS_getsockname, SYS_getpeername,  SYS_ioctl,
        SYS_fcntl,   SYS_fstat,      SYS_fstatfs,    SYS_ftruncate,   SYS_memfd_create, SYS_mmap,
        SYS_mremap,  SYS_openat,     SYS_ppoll,      SYS_eventfd2,    SYS_clone3,       SYS_getrandom,
        SYS_shutdown,
    };
    for (size_t i = 0; i < sizeof calls / sizeof *calls; i++)
        if (calls[i] == call)
            return true;
    return false;
}

/* The program uses these too, but only on its connection. */
static bool is_transfer(long call)
{
    return call == SYS_sendto || call == SYS_recvfrom || call == SYS_recvmsg;
}

static void promotion_with_a_failure(struct actor *victim)
{
    int fd = victim->scene->victim_fd = victim->end.fd, before = open_descriptors();
    steps_begin();
    while (!victim->scene->disturbed && path_info(fd).path != path_expected())
        play_rounds(victim, 1);
    steps_end(victim);
    play_rounds(victim, 40);
    struct path_info info = path_info(fd);
    CHECK(info.path != PATH_TCP || info.reason[0]);
    CHECK_OK(close(fd));
    if (path_expected() == PATH_SHM)
        CHECK_EQ(open_descriptors(), before - 1);
}

TAGGED_CASE(each_call_of_the_set_up_fails, "on-request set-up")
{
    unsigned failures = 0;
    for (unsigned side = 0; side < 2; side++) {
        for (unsigned step = 1;; step += 2 * step_stride()) {
            struct scene *scene = scene_start(2 * step + side, promotion_with_a_failure);
            bool is_halted = halt_at(scene, SYSTEM_CALLS, step);
            if (is_halted) {
                struct call call = entered_call(scene);
                if (is_set_up_call(call.number) ||
                    (is_transfer(call.number) && call.first_argument != scene->victim_fd)) {
                    fail_call(scene, ENOMEM);
                    failures++;
                }
                scene_disturb(scene);
                release(scene);
                await_success(scene->victim);
            }
            scene_judge_complete(scene);
            if (!is_halted)
                break;
        }
    }
    printf("%s: failures=%u\n", case_name(), failures);
    CHECK_GT(failures, 0);
}
