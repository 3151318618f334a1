#include "stepper.h"

#include <signal.h>
#include <stddef.h>
#include <sys/ptrace.h>
#include <sys/user.h>
#include <sys/wait.h>

enum { SYSTEM_CALL_TRAP = SIGTRAP | 0x80 };

void steps_begin(void)
{
    CHECK_OK(ptrace(PTRACE_TRACEME, 0, 0, 0));
    CHECK_OK(raise(SIGSTOP));
}

void steps_end(struct actor *victim)
{
    victim->scene->passed = true;
}

/* The signal that halted the victim, or 0 if it has succeeded. */
static int await_halt(const struct scene *scene)
{
    int status;
    CHECK_EQ(waitpid(scene->victim, &status, 0), scene->victim);
    if (WIFSTOPPED(status))
        return WSTOPSIG(status);
    CHECK_EQ(status, 0);
    return 0;
}

static bool step(const struct scene *scene, enum grain grain)
{
    for (long signal = 0;;) {
        CHECK_OK(ptrace(grain == SYSTEM_CALLS ? PTRACE_SYSCALL : PTRACE_SINGLESTEP, scene->victim, 0,
                        signal));
        signal = await_halt(scene);
        if (signal == 0 || signal == SIGTRAP || signal == SYSTEM_CALL_TRAP)
            return signal != 0;
    }
}

bool halt_at(struct scene *scene, enum grain grain, unsigned steps)
{
    for (long signal; (signal = await_halt(scene)) != SIGSTOP;)
        CHECK_OK(ptrace(PTRACE_CONT, scene->victim, 0, signal));
    CHECK_OK(ptrace(PTRACE_SETOPTIONS, scene->victim, 0, PTRACE_O_TRACESYSGOOD | PTRACE_O_EXITKILL));
    for (unsigned taken = 0; taken < steps; taken++) {
        if (!step(scene, grain))
            return false;
        if (scene->passed) {
            release(scene);
            await_success(scene->victim);
            return false;
        }
    }
    return true;
}

struct call entered_call(const struct scene *scene)
{
    struct __ptrace_syscall_info info;
    CHECK_OK(ptrace(PTRACE_GET_SYSCALL_INFO, scene->victim, sizeof info, &info));
    bool enters = info.op == PTRACE_SYSCALL_INFO_ENTRY;
    return (struct call){enters ? (long)info.entry.nr : -1, info.entry.args[0]};
}

void fail_call(const struct scene *scene, int error)
{
#ifdef __x86_64__
    CHECK_OK(ptrace(PTRACE_POKEUSER, scene->victim, offsetof(struct user, regs.orig_rax), -1L));
    CHECK(step(scene, SYSTEM_CALLS));
    CHECK_OK(ptrace(PTRACE_POKEUSER, scene->victim, offsetof(struct user, regs.rax), (long)-error));
#else
    FAIL("cannot give process %d error %d on this architecture", scene->victim, error);
#endif
}

void release(const struct scene *scene)
{
    CHECK_OK(ptrace(PTRACE_DETACH, scene->victim, 0, 0));
}

unsigned step_stride(void)
{
    return setting_number("TEST_STEP_STRIDE", 1);
}
