/* Two coroutines that a timer switches between, mostly while one is blocked in a call. */
#include <setjmp.h>
#include <sys/epoll.h>
#include <ucontext.h>

#include "undisturbed.h"

enum { STACK_BYTES = 256 * 1024, ROUNDS = 300 };

static struct pair pair;
static volatile int running;
static ucontext_t contexts[2];
static sigjmp_buf places[2];

static void switch_by_jump(int signal)
{
    int saved = errno;
    if (sigsetjmp(places[running], 1) == 0)
        siglongjmp(places[running = !running], signal);
    errno = saved;
}

static void switch_by_context(int signal)
{
    int saved = errno;
    (void)signal;
    running = !running;
    CHECK_OK(swapcontext(&contexts[!running], &contexts[running]));
    errno = saved;
}

static void take_message(struct end *end, int set, int round)
{
    if (round % 3 == 1)
        CHECK_EQ(TEMP_FAILURE_RETRY(poll(&(struct pollfd){end->fd, POLLIN, 0}, 1, -1)), 1);
    if (round % 3 == 2)
        CHECK_EQ(TEMP_FAILURE_RETRY(epoll_wait(set, &(struct epoll_event){0}, 1, -1)), 1);
    end_receive(end, MESSAGE);
}

static int set_with(int fd)
{
    int set = CHECK_OK(epoll_create1(0));
    CHECK_OK(epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN}));
    return set;
}

static void echo(void)
{
    int set = set_with(pair.server.fd);
    /* A switch installs the saved mask before it leaves the old stack. A tick at that moment would
     * save the wrong coroutine in this one's place, so the mask must hold it back. */
    sigset_t tick;
    sigemptyset(&tick);
    sigaddset(&tick, SIGALRM);
    CHECK_OK(sigprocmask(SIG_BLOCK, &tick, NULL));
    if (sigsetjmp(places[1], 1) == 0)
        CHECK_OK(swapcontext(&contexts[1], &contexts[0]));
    CHECK_OK(sigprocmask(SIG_UNBLOCK, &tick, NULL));
    for (volatile int round = 0;; round++) {
        take_message(&pair.server, set, round < ROUNDS ? round : 0);
        end_send(&pair.server, MESSAGE);
    }
}

/* Whether a jump passes a frame depends on which stack lies higher. */
static void check_switching(void (*switch_over)(int), bool is_on_main_stack)
{
    static char elsewhere[STACK_BYTES];
    char above[STACK_BYTES];
    pair = pair_fast();
    int set = set_with(pair.client.fd);
    CHECK_OK(getcontext(&contexts[1]));
    contexts[1].uc_stack = (stack_t){is_on_main_stack ? above : elsewhere, 0, STACK_BYTES};
    makecontext(&contexts[1], echo, 0);
    CHECK_OK(swapcontext(&contexts[0], &contexts[1]));
    handle(SIGALRM, switch_over, SA_RESTART);
    pair_warm_up(&pair);
    alarm_every(500);
    for (int round = 0; round < ROUNDS; round++) {
        end_send(&pair.client, MESSAGE);
        take_message(&pair.client, set, round);
    }
    usleep(5000);
    signal(SIGALRM, SIG_IGN);

    /* The other coroutine never goes on, and its call must not keep the socket open. */
    CHECK_PATH(pair.server.fd);
    CHECK_OK(close(pair.server.fd));
    CHECK_EQ(read(pair.client.fd, &(char){0}, 1), 0);
    /* This runs whatever clean-up is still registered. */
    pthread_exit(NULL);
}

CASE(timer_switches_stacks_by_siglongjmp)
{
    check_switching(switch_by_jump, false);
}

CASE(timer_switches_within_the_main_stack)
{
    check_switching(switch_by_jump, true);
}

CASE(timer_switches_stacks_by_swapcontext)
{
    check_switching(switch_by_context, false);
}
