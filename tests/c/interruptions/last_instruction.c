/* A signal comes when a call has spun in vain, and its thread is one instruction from blocking. */
#include <poll.h>
#include <sys/epoll.h>
#include <sys/ptrace.h>
#include <sys/wait.h>
#include <unistd.h>

#include "scene.h"

#ifdef __x86_64__
enum { SYSCALL_BYTES = 2 };
#else
enum { SYSCALL_BYTES = 4 };
#endif
enum { WARM_UP_ROUNDS = 300, LONGER_THAN_A_NAP_MS = 400 };

static void ignore(int signal)
{
    (void)signal;
}

static long wait_for_input(enum call call, int fd, int set)
{
    char byte;
    struct pollfd entries[] = {{fd, POLLIN, 0}, {-1, 0, 0}};
    fd_set readable;
    FD_ZERO(&readable);
    FD_SET(fd, &readable);
    return call == RECV     ? recv(fd, &byte, 1, MSG_PEEK)
           : call == POLL   ? poll(entries, 2, -1)
           : call == SELECT ? select(fd + 1, &readable, NULL, NULL, NULL)
                            : epoll_wait(set, &(struct epoll_event){0}, 1, -1);
}

static void be_victim(enum call call)
{
    install_handler(SIGUSR1, ignore, 0);
    CHECK_OK(ptrace(PTRACE_TRACEME, 0, 0, 0));
    struct pair pair = pair_fast();
    int set = CHECK_OK(epoll_create1(0));
    if (call == EPOLL_WAIT)
        CHECK_OK(epoll_ctl(set, EPOLL_CTL_ADD, pair.server.fd,
                           &(struct epoll_event){.events = EPOLLIN}));
    for (int round = 0; round < WARM_UP_ROUNDS; round++) {
        end_send(&pair.client, 1);
        CHECK_EQ(wait_for_input(call, pair.server.fd, set), 1);
        end_receive(&pair.server, 1);
    }
    CHECK_CARRIED(pair.server.fd, 0, 1);
    raise(SIGSTOP);
    CHECK_ERRNO(wait_for_input(call, pair.server.fd, set), EINTR);
    _exit(0);
}

static pid_t start_victim(enum call call)
{
    int status;
    pid_t victim = CHECK_OK(fork());
    if (victim == 0)
        be_victim(call);
    CHECK_OK(waitpid(victim, &status, 0));
    CHECK(WIFSTOPPED(status));
    return victim;
}

static uint64_t position(pid_t victim)
{
    struct __ptrace_syscall_info info;
    CHECK_OK(ptrace(PTRACE_GET_SYSCALL_INFO, victim, sizeof info, &info));
    return info.instruction_pointer;
}

/* Interrupts a victim that is asleep, and returns the address of its system call. Every victim is
 * a fork of this process, so the address holds for all. */
static uint64_t find_blocking_call(enum call call)
{
    pid_t victim = start_victim(call);
    CHECK_OK(ptrace(PTRACE_CONT, victim, 0, 0));
    usleep(LONGER_THAN_A_NAP_MS * 1000);
    await_asleep(victim);
    CHECK_OK(kill(victim, SIGUSR1));
    CHECK_OK(waitpid(victim, NULL, 0));
    uint64_t address = position(victim) - SYSCALL_BYTES;
    CHECK_OK(ptrace(PTRACE_DETACH, victim, 0, SIGUSR1));
    await_success(victim);
    return address;
}

static void interrupt_at_last_instruction(enum call call)
{
    uint64_t address = find_blocking_call(call);
    /* The kernel's call has no instructions of its own before that one. */
    if (path_expected() == PATH_TCP)
        return;
    pid_t victim = start_victim(call);
    while (position(victim) != address) {
        CHECK_OK(ptrace(PTRACE_SINGLESTEP, victim, 0, 0));
        CHECK_OK(waitpid(victim, NULL, 0));
    }
    CHECK_OK(ptrace(PTRACE_CONT, victim, 0, SIGUSR1));
    await_success(victim);
}

#define LAST_INSTRUCTION(name, call)                                      \
    TAGGED_CASE(signal_just_before_##name, "on-request last-instruction") \
    {                                                                     \
        interrupt_at_last_instruction(call);                              \
    }

LAST_INSTRUCTION(recv, RECV)
LAST_INSTRUCTION(poll, POLL)
LAST_INSTRUCTION(select, SELECT)
LAST_INSTRUCTION(epoll_wait, EPOLL_WAIT)
