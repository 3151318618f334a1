/* A victim thread plays ping-pong with an echo thread while it is sent a stream of signals. */
#include <poll.h>
#include <semaphore.h>
#include <unistd.h>

#include "scene.h"

enum { PING = 'p', FROM_HANDLER = 'h', LAST = 'l', QUEUE_DEPTH = 4 };

static struct pair pair;
static pthread_t victim;
static sem_t ready, handled;
static atomic_bool calm;
static atomic_long pings, signals_handled, echoed_from_handler;
static char alternate_stack[256 * 1024];

static void put(int fd, char byte)
{
    CHECK_EQ(TEMP_FAILURE_RETRY(send(fd, &byte, 1, 0)), 1);
}

static char take(int fd)
{
    char byte;
    CHECK_EQ(TEMP_FAILURE_RETRY(recv(fd, &byte, 1, 0)), 1);
    return byte;
}

static void *echo(void *unused)
{
    for (char byte; (byte = take(pair.server.fd)) != LAST;) {
        if (byte == FROM_HANDLER) {
            echoed_from_handler++;
        } else {
            CHECK_EQ(byte, PING);
            end_send(&pair.server, 1);
        }
    }
    return unused;
}

static void *ping(void *unused)
{
    CHECK_OK(
        sigaltstack(&(stack_t){.ss_sp = alternate_stack, .ss_size = sizeof alternate_stack}, NULL));
    while (!calm) {
        put(pair.client.fd, PING);
        if (pings % 2)
            CHECK_EQ(TEMP_FAILURE_RETRY(poll(&(struct pollfd){pair.client.fd, POLLIN, 0}, 1, -1)),
                     1);
        char byte = take(pair.client.fd);
        stream_consume(&pair.client.in, &byte, 1);
        if (pings++ == 0)
            sem_post(&ready);
    }
    put(pair.client.fd, LAST);
    return unused;
}

static long storm_size(void)
{
    return setting_number("TEST_SIGNALS", path_expected() == PATH_RDMA ? 300 : 4000);
}

static void note_handled(void)
{
    CHECK(pthread_equal(pthread_self(), victim));
    signals_handled++;
    sem_post(&handled);
}

/* Real-time signals queue up and keep their order; the others go one at a time. */
static void rain(int signal, const struct sigaction *action)
{
    long depth = signal >= SIGRTMIN ? QUEUE_DEPTH : 1, count = storm_size();
    struct random random = random_seeded(signal);
    for (long sent = 0; sent < count + depth; sent++) {
        if (sent >= depth)
            CHECK_OK(sem_wait(&handled));
        if (sent >= count)
            continue;
        /* Lets the victim resume its traffic, so that each signal arrives at another place. */
        if (random_one_in(&random, 2))
            usleep(random_below(&random, 50));
        if (sent == 0 || action->sa_flags & SA_RESETHAND)
            CHECK_OK(sigaction(signal, action, NULL));
        CHECK_EQ(pthread_sigqueue(victim, signal, (union sigval){.sival_int = sent}), 0);
    }
    CHECK_EQ(signals_handled, count);
}

static void weather(void *(*work)(void *), int signal, struct sigaction action)
{
    CHECK_OK(sem_init(&ready, 0, 0));
    CHECK_OK(sem_init(&handled, 0, 0));
    CHECK_EQ(pthread_create(&victim, NULL, work, NULL), 0);
    CHECK_OK(sem_wait(&ready));
    rain(signal, &action);
    calm = true;
    CHECK_EQ(pthread_join(victim, NULL), 0);
}

static void storm(int signal, struct sigaction action)
{
    pair = pair_fast();
    pthread_t echoer;
    CHECK_EQ(pthread_create(&echoer, NULL, echo, NULL), 0);
    weather(ping, signal, action);
    CHECK_EQ(pthread_join(echoer, NULL), 0);
    CHECK_GT(pings, 1);
    check_still_fast(&pair);
}

static bool is_blocked(int signal)
{
    sigset_t blocked;
    CHECK_EQ(pthread_sigmask(SIG_BLOCK, NULL, &blocked), 0);
    return sigismember(&blocked, signal);
}

static void check_info(int signal, siginfo_t *info, void *context)
{
    CHECK_EQ(info->si_signo, signal);
    CHECK_EQ(info->si_code, SI_QUEUE);
    CHECK_EQ(info->si_pid, getpid());
    CHECK_EQ(info->si_value.sival_int, signals_handled);
    CHECK(!sigismember(&((ucontext_t *)context)->uc_sigmask, signal));
    CHECK(is_blocked(signal));
    note_handled();
}

CASE(storm_siginfo)
{
    storm(SIGRTMIN, (struct sigaction){.sa_sigaction = check_info, .sa_flags = SA_SIGINFO});
}

/* A second delivery of the same signal would now end the process. */
static void check_reset(int signal)
{
    CHECK(action_of(signal).sa_handler == SIG_DFL);
    note_handled();
}

CASE(storm_resethand)
{
    storm(SIGUSR1, (struct sigaction){.sa_handler = check_reset, .sa_flags = SA_RESETHAND});
}

static void check_nesting(int signal)
{
    static volatile sig_atomic_t raising;
    CHECK(!is_blocked(signal) && is_blocked(SIGHUP));
    if (raising) {
        raising = false;
        return;
    }
    raising = true;
    raise(signal);
    CHECK(!raising);
    note_handled();
}

CASE(storm_nodefer)
{
    struct sigaction action = {.sa_handler = check_nesting, .sa_flags = SA_NODEFER | SA_RESTART};
    sigaddset(&action.sa_mask, SIGHUP);
    storm(SIGUSR1, action);
}

static void check_stack(int signal)
{
    CHECK_LT((uintptr_t)&signal - (uintptr_t)alternate_stack, sizeof alternate_stack);
    CHECK_GE((uintptr_t)&signal, (uintptr_t)alternate_stack);
    note_handled();
}

CASE(storm_onstack)
{
    storm(SIGUSR1, (struct sigaction){.sa_handler = check_stack, .sa_flags = SA_ONSTACK});
}

static void write_in_handler(int signal)
{
    (void)signal;
    int saved_errno = errno;
    put(pair.client.fd, FROM_HANDLER);
    errno = saved_errno;
    note_handled();
}

CASE(storm_of_writing_handlers)
{
    storm(SIGUSR1, (struct sigaction){.sa_handler = write_in_handler, .sa_flags = SA_RESTART});
    CHECK_EQ(echoed_from_handler, storm_size());
}

static sigjmp_buf restart_point;

static void jump_in_handler(int signal)
{
    (void)signal;
    note_handled();
    siglongjmp(restart_point, 1);
}

/* Takes no bytes: a jump out of a call that has just taken one loses it, on the kernel too. */
static void *peek(void *unused)
{
    if (sigsetjmp(restart_point, 1) == 0)
        sem_post(&ready);
    while (!calm) {
        char bytes[64];
        CHECK_EQ(poll(&(struct pollfd){pair.client.fd, POLLIN, 0}, 1, -1), 1);
        CHECK_EQ(recv(pair.client.fd, bytes, sizeof bytes, MSG_PEEK), sizeof bytes);
        stream_compare(&pair.client.in, bytes, sizeof bytes);
    }
    return unused;
}

CASE(storm_of_jumps)
{
    pair = pair_fast();
    leave_unread(&pair.server, &pair.client, 64);
    weather(peek, SIGUSR1, (struct sigaction){.sa_handler = jump_in_handler});
    check_still_fast(&pair);
}
