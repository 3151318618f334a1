/* Buffers in a mapped file that has been truncated. */
#include <sys/uio.h>

#include "undisturbed.h"

enum { MAPPED = 256 * 1024 };

/* Only the first `kept` bytes of the mapping are in its file. */
static char *truncated_mapping(size_t kept)
{
    int file = CHECK_OK(memfd_create("file", 0));
    CHECK_OK(ftruncate(file, MAPPED));
    char *start = mmap(NULL, MAPPED, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    CHECK(start != MAP_FAILED);
    CHECK_OK(ftruncate(file, kept));
    return start;
}

static void check_faults(struct pair *pair)
{
    char *missing = truncated_mapping(0);
    for (size_t length = 1; length <= MAPPED; length *= 8) {
        pair_warm_up(pair);
        leave_unread(&pair->client, &pair->server, MESSAGE);
        CHECK_ERRNO(recv(pair->server.fd, missing, length, MSG_PEEK), EFAULT);
        CHECK_ERRNO(read(pair->server.fd, missing, length), EFAULT);
        CHECK_ERRNO(write(pair->client.fd, missing, length), EFAULT);
        CHECK_ERRNO(writev(pair->client.fd, &(struct iovec){missing, length}, 1), EFAULT);
    }
    pair_warm_up(pair);
}

static volatile int faults;

static void count_fault(int signal)
{
    faults += signal == SIGBUS;
}

static struct sigaction action_on_fault(void)
{
    struct sigaction action;
    CHECK_OK(sigaction(SIGBUS, NULL, &action));
    return action;
}

CASE(truncated_mapping_gives_efault)
{
    struct pair pair = pair_fast();
    check_faults(&pair);
    CHECK(action_on_fault().sa_handler == SIG_DFL);
    CHECK_EQ(action_on_fault().sa_flags & SA_SIGINFO, 0);
}

CASE(truncated_mapping_runs_no_handler)
{
    struct pair pair = pair_fast();
    handle(SIGBUS, count_fault, SA_RESETHAND);
    check_faults(&pair);
    CHECK_EQ(faults, 0);
    CHECK_OK(raise(SIGBUS));
    CHECK_EQ(faults, 1);
    check_faults(&pair);
    CHECK(signal(SIGBUS, SIG_IGN) == SIG_DFL);
    CHECK_OK(raise(SIGBUS));
    check_faults(&pair);
}

static void *check_blocked(void *unused)
{
    sigset_t mask;
    CHECK_EQ(pthread_sigmask(SIG_BLOCK, NULL, &mask), 0);
    CHECK(sigismember(&mask, SIGBUS));
    return unused;
}

CASE(truncated_mapping_gives_efault_with_all_signals_blocked)
{
    sigset_t all;
    pthread_t thread;
    struct pair pair = pair_fast();
    sigfillset(&all);
    CHECK_OK(sigprocmask(SIG_SETMASK, &all, NULL));
    check_faults(&pair);
    check_blocked(NULL);
    pair_warm_up(&pair);
    CHECK_EQ(pthread_create(&thread, NULL, check_blocked, NULL), 0);
    CHECK_EQ(pthread_join(thread, NULL), 0);
    pair_warm_up(&pair);
    CHECK_OK(kill(getpid(), SIGBUS));
    CHECK_EQ(sigwaitinfo(&all, NULL), SIGBUS);
}

CASE(write_that_runs_into_a_missing_page_keeps_the_stream_whole)
{
    struct pair pair = pair_fast();
    for (size_t kept = 4096; kept < MAPPED / 2; kept *= 3) {
        char *start = truncated_mapping(kept);
        pair_warm_up(&pair);
        stream_fill(&pair.client.out, start, kept);
        ssize_t sent = send(pair.client.fd, start, MAPPED, MSG_DONTWAIT);
        CHECK(sent < 0 ? errno == EFAULT : (size_t)sent <= kept);
        pair.client.out.offset += sent < 0 ? 0 : sent;
    }
    pair_warm_up(&pair);
}

CASE(programs_own_fault_still_kills_it)
{
    set_limit(RLIMIT_CORE, 0);
    for (int how = 0; how < 4; how++) {
        pid_t child = CHECK_OK(fork());
        if (child == 0) {
            sigset_t all;
            sigfillset(&all);
            if (how == 1)
                signal(SIGBUS, SIG_IGN);
            if (how == 2) {
                handle(SIGBUS, count_fault, 0);
                CHECK_OK(sigprocmask(SIG_SETMASK, &all, NULL));
            }
            pair_fast();
            _exit(how == 3 ? raise(SIGBUS) : *(volatile char *)truncated_mapping(0));
        }
        await_killed(child, SIGBUS);
    }
}
