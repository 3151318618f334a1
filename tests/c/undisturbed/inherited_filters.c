/* A program that is started under a seccomp filter. */
#include <dirent.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <stddef.h>
#include <sys/epoll.h>
#include <sys/prctl.h>

#include "undisturbed.h"

enum { NUMBERS_OF_CALLS = 470, END = -1 };

/* The argument is "fast", "any" or the reason for TCP. */
ROLE(filtered)
{
    struct pair pair = pair_connect();
    int set = CHECK_OK(epoll_create1(0));
    CHECK_OK(epoll_ctl(set, EPOLL_CTL_ADD, pair.server.fd, &(struct epoll_event){EPOLLIN, {0}}));
    for (int round = 0; round < BUSY_ROUNDS / 2; round++) {
        end_send(&pair.client, MESSAGE);
        CHECK_EQ(epoll_wait(set, &(struct epoll_event){0}, 1, -1), 1);
        end_receive(&pair.server, MESSAGE);
    }
    CHECK_EQ(epoll_wait(set, &(struct epoll_event){0}, 1, 2), 0);
    if (strcmp(arguments[0], "any") != 0) {
        CHECK_ERRNO(waitpid(-1, NULL, __WALL | WNOHANG), ECHILD);
        if (strcmp(arguments[0], "fast") == 0)
            pair_warm_up(&pair);
        else
            check_tcp_reason(pair.client.fd, arguments[0]);
    }
    end_send(&pair.client, MESSAGE);
    pair_close(&pair);
}

ROLE(filtered_without_a_socket)
{
}

static int status_under(unsigned action, const int *calls, const char *role, const char *argument,
                        bool has_library)
{
    int status;
    pid_t child = CHECK_OK(fork());
    if (child == 0) {
        struct sock_filter code[64] = {
            BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr))};
        struct sock_fprog program = {1, code};
        for (; *calls != END; calls++) {
            code[program.len++] = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ, *calls, 0, 1);
            code[program.len++] = (struct sock_filter)BPF_STMT(BPF_RET, action);
        }
        code[program.len++] = (struct sock_filter)BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW);
        const char *file = own_program();
        if (!has_library)
            unsetenv("LD_PRELOAD");
        CHECK_OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
        CHECK_OK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program));
        CHECK_OK(execl(file, file, "--role", role, argument, NULL));
    }
    CHECK_OK(waitpid(child, &status, 0));
    return status;
}

static void check_outcome(unsigned action, const int *calls, const char *outcome)
{
    CHECK_EQ(status_under(action, calls, "filtered", outcome, true), 0);
}

CASE(filter_that_refuses_rare_calls_leaves_the_fast_path)
{
    check_outcome(SECCOMP_RET_ERRNO | ENOSYS, (int[]){SYS_clone3, SYS_bpf, SYS_futex_waitv, END},
                  "fast");
}

CASE(filter_that_kills_for_calls_of_little_use_leaves_the_fast_path)
{
    check_outcome(SECCOMP_RET_KILL_PROCESS,
                  (int[]){SYS_shmget, SYS_shmctl, SYS_shmat, SYS_membarrier, END},
                  "fast");
}

CASE(filter_that_kills_for_a_needed_call_leaves_no_core_file)
{
    struct rlimit core;
    char folder[] = "cores-XXXXXX";
    CHECK_OK(getrlimit(RLIMIT_CORE, &core));
    set_limit(RLIMIT_CORE, core.rlim_max);
    CHECK(mkdtemp(folder));
    CHECK_OK(chdir(folder));
    const unsigned actions[] = {SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_KILL_THREAD, SECCOMP_RET_TRAP};
    const char *reason = "inherited-seccomp";
    for (size_t i = 0; i < COUNT(actions); i++)
        check_outcome(actions[i], (int[]){SYS_memfd_create, SYS_prctl, END}, reason);
    CHECK_OK(chdir(".."));
    CHECK_OK(rmdir(folder));
}

static void check_every_call(const char *role, int exception)
{
    set_limit(RLIMIT_CORE, 0);
    for (int call = 0; call < NUMBERS_OF_CALLS; call++) {
        int calls[] = {call, END};
        if (call != exception && status_under(SECCOMP_RET_KILL_PROCESS, calls, role, "any", true) &&
            !status_under(SECCOMP_RET_KILL_PROCESS, calls, role, "any", false))
            FAIL("only the library makes system call %d", call);
    }
}

TAGGED_CASE(no_single_fatal_call_kills_a_program_without_a_socket, "on-request unlogged")
{
    check_every_call("filtered_without_a_socket", END);
}

/* The library cannot find out safely whether it may start its probe. */
TAGGED_CASE(no_single_fatal_call_kills_a_busy_program, "on-request unlogged")
{
    check_every_call("filtered", SYS_clone);
}

ROLE(filtered_in_a_new_pid_namespace)
{
    CHECK_OK(unshare(CLONE_NEWUSER | CLONE_NEWPID));
    test_socket(0);
    pid_t first = CHECK_OK(fork());
    if (first == 0)
        _exit(getpid() != 1);
    await_success(first);
}

CASE(probe_does_not_become_the_first_process_of_a_pid_namespace)
{
    const char *role = "filtered_in_a_new_pid_namespace";
    CHECK_EQ(status_under(SECCOMP_RET_KILL_PROCESS, (int[]){SYS_bpf, END}, role, "any", true), 0);
}
