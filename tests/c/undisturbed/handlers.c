/* Signal handlers as code sees them that goes past libc, and handlers that meet a fork. */
#include <dirent.h>
#include <setjmp.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include "undisturbed.h"

struct kernel_action {
    void (*handler)(int);
    unsigned long flags, restorer, mask;
};

static struct kernel_action exchange_past_libc(int signal, const struct kernel_action *new)
{
    struct kernel_action old;
    CHECK_OK(unseen_call(SYS_rt_sigaction, signal, (long)new, (long)&old, sizeof old.mask));
    return old;
}

static volatile int runs[3];
static void (*before_second)(int);
static struct sigaction before_third;

static void first(int signal)
{
    runs[0] += signal == SIGUSR1;
}

static void second(int signal)
{
    runs[1]++;
    before_second(signal);
}

static void third(int signal)
{
    CHECK_LT(runs[2]++, 10);
    before_third.sa_handler(signal);
}

static int count_entries(const char *folder)
{
    DIR *listing = opendir(folder);
    int count = 0;
    CHECK(listing);
    while (readdir(listing))
        count++;
    closedir(listing);
    return count;
}

TAGGED_CASE(process_without_a_tcp_socket_has_nothing_of_the_library, "on-request unlogged")
{
    int ends[2];
    closefrom(3);
    handle(SIGUSR1, first, 0);
    CHECK(signal(SIGUSR2, first) == SIG_DFL);
    CHECK_OK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    int set = CHECK_OK(epoll_create1(0)), datagrams = CHECK_OK(socket(AF_INET, SOCK_DGRAM, 0));
    CHECK_OK(epoll_ctl(set, EPOLL_CTL_ADD, ends[0], &(struct epoll_event){.events = EPOLLIN}));
    for (int round = 0; round < BUSY_ROUNDS; round++) {
        CHECK_EQ(write(ends[1], "x", 1), 1);
        CHECK_EQ(epoll_wait(set, &(struct epoll_event){0}, 1, -1), 1);
        CHECK_EQ(read(ends[0], &(char){0}, 1), 1);
    }
    CHECK_EQ(system("exit 0"), 0);

    for (int signal = 1; signal < SIGSYS; signal++) {
        void (*handler)(int) = exchange_past_libc(signal, NULL).handler;
        CHECK(signal == SIGUSR1 || signal == SIGUSR2 ? handler == first
                                                     : handler == SIG_DFL || handler == SIG_IGN);
    }
    /* Each listing has its two dots, and that of descriptors has its own. */
    CHECK_EQ(count_entries("/proc/self/task"), 2 + 1);
    CHECK_EQ(count_entries("/proc/self/fd"), 2 + 1 + datagrams + 1);
    FILE *maps = fopen("/proc/self/maps", "r");
    for (char line[512]; fgets(line, sizeof line, maps);)
        if (strstr(line, " rw-s "))
            FAIL("shared memory: %s", line);
}

static void check_chain(void)
{
    struct kernel_action action = exchange_past_libc(SIGUSR1, NULL);
    before_second = action.handler;
    action.handler = second;
    exchange_past_libc(SIGUSR1, &action);
    CHECK_OK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = third}, &before_third));
    CHECK(before_third.sa_handler == second);
    CHECK_OK(raise(SIGUSR1));
    CHECK(runs[0] == 1 && runs[1] == 1 && runs[2] == 1);

    /* What was read long ago still stands for the first handler. */
    action.handler = before_second;
    exchange_past_libc(SIGUSR1, &action);
    CHECK_OK(raise(SIGUSR1));
    CHECK(runs[0] == 2 && runs[1] == 1 && runs[2] == 1);
    CHECK(signal(SIGUSR1, SIG_DFL) == first);
}

CASE(handlers_chain_past_libc)
{
    handle(SIGUSR1, first, 0);
    struct pair pair = pair_fast();
    check_chain();
    pair_warm_up(&pair);
}

CASE(syscall_reads_the_programs_handler)
{
    struct kernel_action old;
    pair_fast();
    handle(SIGUSR1, first, SA_RESTART);
    CHECK_OK(syscall(SYS_rt_sigaction, SIGUSR1, NULL, &old, sizeof old.mask));
    CHECK(old.handler == first);
    CHECK_EQ(old.flags & (SA_RESTART | SA_SIGINFO), SA_RESTART);
}

CASE(handler_installed_past_libc_ends_a_read)
{
    struct pair pair = pair_fast();
    handle(SIGALRM, first, 0);
    struct kernel_action action = exchange_past_libc(SIGALRM, NULL);
    action.handler = first;
    exchange_past_libc(SIGALRM, &action);
    alarm_every(5000);
    for (int i = 0; i < 20; i++)
        CHECK_ERRNO(read(pair.server.fd, &(char){0}, 1), EINTR);
}

static struct pair busy;
static atomic_bool is_over;

static void exchange_in_handler(int signal)
{
    int saved = errno;
    (void)signal;
    end_send(&busy.client, 1);
    CHECK_EQ(poll(&(struct pollfd){busy.server.fd, POLLIN, 0}, 1, -1), 1);
    end_receive(&busy.server, 1);
    errno = saved;
}

static void *hold_libcs_locks(void *unused)
{
    sigset_t none;
    sigemptyset(&none);
    CHECK_EQ(pthread_sigmask(SIG_SETMASK, &none, NULL), 0);
    while (!is_over) {
        void *volatile block = malloc(5000);
        free(block);
        fflush(NULL);
    }
    return unused;
}

/* A child may have been made in the middle of the handler's calls, and must work all the same. */
CASE(handler_uses_a_socket_while_another_thread_forks)
{
    sigset_t all;
    pthread_t thread;
    busy = pair_fast();
    sigfillset(&all);
    CHECK_EQ(pthread_sigmask(SIG_SETMASK, &all, NULL), 0);
    handle(SIGALRM, exchange_in_handler, SA_RESTART);
    CHECK_EQ(pthread_create(&thread, NULL, hold_libcs_locks, NULL), 0);
    alarm_every(300);
    for (int forks = 0; forks < 400; forks++) {
        pid_t child = CHECK_OK(fork());
        if (child == 0) {
            struct pair own = pair_connect();
            pair_exchange(&own, 2, MESSAGE);
            pair_close(&own);
            pair_close(&busy);
            exit(0);
        }
        await_success(child);
    }
    is_over = true;
    CHECK_EQ(pthread_join(thread, NULL), 0);
    CHECK_GT(busy.server.in.offset, 0);
    pair_exchange(&busy, BUSY_ROUNDS, MESSAGE);
}

static sigjmp_buf way_out;

static void jump_out(int signal)
{
    siglongjmp(way_out, signal);
}

CASE(handler_jumps_out_of_waits_before_the_first_socket)
{
    static volatile int jumps;
    int set = CHECK_OK(epoll_create1(0));
    CHECK_OK(epoll_ctl(set, EPOLL_CTL_ADD, CHECK_OK(eventfd(1, 0)),
                       &(struct epoll_event){.events = EPOLLIN}));
    handle(SIGALRM, jump_out, 0);
    if (sigsetjmp(way_out, 1) == 0)
        alarm_every(100);
    for (jumps++; jumps < 2000;) {
        CHECK_EQ(epoll_wait(set, &(struct epoll_event){0}, 1, -1), 1);
        CHECK_EQ(poll(&(struct pollfd){set, POLLIN, 0}, 1, -1), 1);
    }
    signal(SIGALRM, SIG_IGN);
    pair_fast();
}

static int early_set;
static atomic_int early_thread;

static void *echo_through_epoll(void *unused)
{
    early_thread = gettid();
    for (int round = 0; round < 2 * BUSY_ROUNDS; round++) {
        struct epoll_event event;
        CHECK_EQ(epoll_wait(early_set, &event, 1, -1), 1);
        CHECK(event.data.ptr == &busy);
        end_receive(&busy.server, MESSAGE);
        end_send(&busy.server, MESSAGE);
    }
    return unused;
}

CASE(thread_waits_in_epoll_since_before_the_first_socket)
{
    pthread_t thread;
    early_set = CHECK_OK(epoll_create1(0));
    CHECK_EQ(pthread_create(&thread, NULL, echo_through_epoll, NULL), 0);
    while (!early_thread)
        sched_yield();
    await_asleep(early_thread);
    busy = pair_fast();
    uint64_t before = path_fast_received(busy.server.fd);
    CHECK_OK(epoll_ctl(early_set, EPOLL_CTL_ADD, busy.server.fd,
                       &(struct epoll_event){EPOLLIN, {.ptr = &busy}}));
    for (int round = 0; round < 2 * BUSY_ROUNDS; round++) {
        end_send(&busy.client, MESSAGE);
        end_receive(&busy.client, MESSAGE);
    }
    CHECK_EQ(pthread_join(thread, NULL), 0);
    CHECK_CARRIED(busy.server.fd, 0, before + MESSAGE);
}
