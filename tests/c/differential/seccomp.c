/* A process under a filter that kills it for any call that it does not make itself. Its peer is
 * another process, unfiltered, which checks the path. */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#include "remote.h"

enum { MAX_ALLOWED = 8, NO_WAIT_CALL = -1 };

/* Chosen by the case, before the filtered process is forked. */
static struct {
    void (*install)(const int *allowed, size_t count);
    int wait_call;
    size_t unread;
} plan;

static struct sock_fprog *program_allowing(const int *allowed, size_t count)
{
    static struct sock_filter code[2 * MAX_ALLOWED + 2];
    static struct sock_fprog program = {.filter = code};
    code[program.len++] =
        (struct sock_filter)BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr));
    for (size_t i = 0; i < count; i++) {
        code[program.len++] =
            (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, allowed[i], 0, 1);
        code[program.len++] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
    }
    code[program.len++] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS);
    return &program;
}

static void install_by_prctl(const int *allowed, size_t count)
{
    CHECK_OK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, program_allowing(allowed, count)));
}

static void install_by_syscall(const int *allowed, size_t count)
{
    CHECK_OK(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC,
                     program_allowing(allowed, count)));
}

static void install_by_libseccomp(const int *allowed, size_t count)
{
    scmp_filter_ctx filter = seccomp_init(SCMP_ACT_KILL_PROCESS);
    CHECK(filter);
    for (size_t i = 0; i < count; i++)
        CHECK_EQ(seccomp_rule_add(filter, SCMP_ACT_ALLOW, allowed[i], 0), 0);
    CHECK_EQ(seccomp_load(filter), 0);
}

static void wait_for_input(int fd, int set)
{
    if (plan.wait_call == SYS_ppoll)
        CHECK_EQ(ppoll(&(struct pollfd){fd, POLLIN, 0}, 1, NULL, NULL), 1);
    else if (plan.wait_call == SYS_epoll_pwait)
        CHECK_EQ(epoll_pwait(set, &(struct epoll_event){0}, 1, -1, NULL), 1);
}

static void serve_filtered(struct end *end)
{
    int set = CHECK_OK(epoll_create1(0));
    CHECK_OK(epoll_ctl(set, EPOLL_CTL_ADD, end->fd, &(struct epoll_event){.events = EPOLLIN}));
    CHECK_OK(setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}));
    CHECK_OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    const int allowed[] = {SYS_read, SYS_write, SYS_close, SYS_exit_group, plan.wait_call};
    plan.install(allowed, COUNT(allowed) - (plan.wait_call == NO_WAIT_CALL));

    end_receive(end, plan.unread);
    for (int round = 0; round < BUSY_ROUNDS; round++) {
        wait_for_input(end->fd, set);
        end_receive(end, MESSAGE);
        end_send(end, MESSAGE);
    }
    end_receive(end, BULK);
    end_send(end, BULK);
    wait_for_input(end->fd, set);
    expect_end_of_file(end->fd);
    CHECK_OK(close(end->fd));
}

/* So that a kill is reported as such, and not as a broken connection. */
static pid_t filtered_process;

static void report_filtered_process(void)
{
    kill(filtered_process, SIGKILL);
    await_killed(filtered_process, SIGKILL);
}

static void check_filter(void (*install)(const int *, size_t), int wait_call, bool promoted)
{
    plan.install = install;
    plan.wait_call = wait_call;
    plan.unread = promoted ? UNREAD : 0;
    struct remote remote =
        promoted ? remote_start(serve_filtered) : remote_start_cold(serve_filtered);
    filtered_process = remote.process;
    check_failure_hook = report_filtered_process;
    signal(SIGPIPE, SIG_IGN);

    end_receive(&remote.end, plan.unread);
    for (int round = 0; round < BUSY_ROUNDS; round++) {
        if (round % 100 == 0)
            await_asleep(remote.process);
        end_send(&remote.end, MESSAGE);
        end_receive(&remote.end, MESSAGE);
    }
    end_send(&remote.end, BULK);
    end_receive(&remote.end, BULK);
    /* A filter cannot be read, so the fast path, which needs calls of its own, ends with it. */
    shut_down_writing(&remote.end);
    check_failure_hook = NULL;
    remote_finish(&remote);
}

#define FILTER_CASES(name)                                       \
    CASE(filter_by_##name##_on_a_fast_connection)                \
    {                                                            \
        check_filter(install_by_##name, NO_WAIT_CALL, true);     \
    }                                                            \
    CASE(filter_by_##name##_on_a_polled_connection)              \
    {                                                            \
        check_filter(install_by_##name, SYS_ppoll, true);        \
    }                                                            \
    CASE(filter_by_##name##_on_a_connection_in_epoll)            \
    {                                                            \
        check_filter(install_by_##name, SYS_epoll_pwait, true);  \
    }                                                            \
    CASE(filter_by_##name##_before_the_connection_is_busy)       \
    {                                                            \
        check_filter(install_by_##name, NO_WAIT_CALL, false);    \
    }

FILTER_CASES(prctl)
FILTER_CASES(syscall)
FILTER_CASES(libseccomp)

static void make_a_forbidden_call(struct end *end)
{
    (void)end;
    CHECK_OK(setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}));
    CHECK_OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    install_by_prctl((int[]){SYS_exit_group}, 1);
    getppid();
}

CASE(filter_is_really_in_force)
{
    await_killed(remote_start(make_a_forbidden_call).process, SIGSYS);
}
