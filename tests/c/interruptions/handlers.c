/* The library wraps signal handlers, and the program must not be able to tell. */
#include "scene.h"

static volatile sig_atomic_t last_handler;

static void first(int signal)
{
    last_handler = signal == SIGUSR1 ? 1 : -1;
}

static void second(int signal)
{
    last_handler = signal == SIGUSR1 ? 2 : -1;
}

static void with_info(int signal, siginfo_t *info, void *context)
{
    last_handler = signal == SIGUSR1 && info->si_signo == SIGUSR1 && context ? 3 : -1;
}

static void check_raise_runs(int handler)
{
    CHECK_OK(raise(SIGUSR1));
    CHECK_EQ(last_handler, handler);
}

CASE(sigaction_reads_back)
{
    const unsigned all = SA_SIGINFO | SA_RESTART | SA_NODEFER | SA_ONSTACK | SA_RESETHAND;
    const unsigned choices[] = {0,          SA_RESTART, SA_NODEFER, SA_ONSTACK, SA_RESETHAND,
                                SA_SIGINFO, all};
    struct pair pair = pair_fast();
    for (size_t i = 0; i < sizeof choices / sizeof *choices; i++) {
        struct sigaction wanted = {.sa_handler = first, .sa_flags = choices[i]}, old;
        if (choices[i] & SA_SIGINFO)
            wanted.sa_sigaction = with_info;
        sigaddset(&wanted.sa_mask, SIGHUP);
        CHECK_OK(sigaction(SIGUSR1, &wanted, NULL));
        CHECK_OK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = second}, &old));
        CHECK(old.sa_handler == wanted.sa_handler);
        CHECK_EQ(old.sa_flags & all, choices[i]);
        for (int signal = 1; signal < 32; signal++)
            CHECK_EQ(sigismember(&old.sa_mask, signal), signal == SIGHUP);
        check_raise_runs(2);

        CHECK_OK(sigaction(SIGUSR1, &old, NULL));
        check_raise_runs(choices[i] & SA_SIGINFO ? 3 : 1);
        CHECK(action_of(SIGUSR1).sa_handler ==
              (choices[i] & SA_RESETHAND ? SIG_DFL : wanted.sa_handler));
    }
    check_still_fast(&pair);
}

CASE(signal_reads_back)
{
    CHECK(signal(SIGUSR1, first) == SIG_DFL);
    struct pair pair = pair_fast();
    CHECK(action_of(SIGUSR1).sa_handler == first);
    CHECK_EQ(action_of(SIGUSR1).sa_flags & (SA_RESTART | SA_SIGINFO), SA_RESTART);
    check_raise_runs(1);
    CHECK(signal(SIGUSR1, second) == first);
    check_raise_runs(2);
    CHECK(sysv_signal(SIGUSR1, first) == second);
    check_raise_runs(1);
    CHECK(signal(SIGUSR1, SIG_IGN) == SIG_DFL);
    CHECK(signal(SIGUSR1, SIG_DFL) == SIG_IGN);
    check_still_fast(&pair);
}

CASE(refused_handlers_change_nothing)
{
    const int refused[] = {-1, 0, SIGKILL, SIGSTOP, NSIG, 100000};
    for (size_t i = 0; i < sizeof refused / sizeof *refused; i++) {
        CHECK_ERRNO(sigaction(refused[i], &(struct sigaction){.sa_handler = first}, NULL), EINVAL);
        CHECK(signal(refused[i], first) == SIG_ERR);
    }
    CHECK(action_of(SIGKILL).sa_handler == SIG_DFL);
}
