/* Signals that come during a fork. */
#include <semaphore.h>
#include <sys/epoll.h>

#include "undisturbed.h"

static sem_t has_lock, may_unlock, has_stopped, may_go_on;
static atomic_int forker_id, user_id;
static struct pair pairs[2];

static void await(sem_t *semaphore)
{
    while (sem_wait(semaphore) != 0)
        CHECK_EQ(errno, EINTR);
}

static ssize_t write_slowly(void *cookie, const char *bytes, size_t length)
{
    (void)cookie, (void)bytes;
    CHECK_OK(sem_post(&has_lock));
    await(&may_unlock);
    return length;
}

/* Stands for a thread that was stopped inside libc: a fork waits for the lock of the list of streams. */
static void *hold_libcs_lock(void *unused)
{
    FILE *stream = fopencookie(NULL, "w", (cookie_io_functions_t){.write = write_slowly});
    CHECK(stream && fputc('x', stream) == 'x' && fflush(NULL) == 0);
    return unused;
}

static void use_library(struct pair *pair)
{
    CHECK_OK(close(CHECK_OK(epoll_create1(0))));
    if (pair->client.fd != 0)
        pair_exchange(pair, 2, MESSAGE);
}

static void *fork_once(void *unused)
{
    forker_id = gettid();
    pid_t child = CHECK_OK(fork());
    if (child == 0) {
        struct pair own = pair_connect();
        use_library(&own);
        _exit(0);
    }
    await_success(child);
    return unused;
}

static atomic_bool is_over;

static void *use_until_over(void *unused)
{
    user_id = gettid();
    for (; !is_over; usleep(1000))
        use_library(&pairs[0]);
    return unused;
}

static void stop_in_handler(int signal)
{
    int saved = errno;
    (void)signal;
    CHECK_OK(sem_post(&has_stopped));
    await(&may_go_on);
    errno = saved;
}

static void use_in_handler(int signal)
{
    use_library(&pairs[0]);
    stop_in_handler(signal);
}

static pthread_t start_until_asleep(void *(*body)(void *), atomic_int *id)
{
    pthread_t thread;
    CHECK_EQ(pthread_create(&thread, NULL, body, NULL), 0);
    while (*id == 0)
        sched_yield();
    await_asleep(*id);
    return thread;
}

/* A collector signals the other threads, and waits for each to stop before any may go on. */
static void check_world_stops(void (*handler)(int), bool has_user)
{
    pthread_t holder, threads[2];
    size_t count = 0;
    CHECK(!(sem_init(&has_lock, 0, 0) | sem_init(&may_unlock, 0, 0)));
    CHECK(!(sem_init(&has_stopped, 0, 0) | sem_init(&may_go_on, 0, 0)));
    handle(SIGUSR1, handler, SA_RESTART);
    CHECK_EQ(pthread_create(&holder, NULL, hold_libcs_lock, NULL), 0);
    await(&has_lock);
    threads[count++] = start_until_asleep(fork_once, &forker_id);
    if (has_user)
        threads[count++] = start_until_asleep(use_until_over, &user_id);

    for (size_t i = 0; i < count; i++) {
        CHECK_EQ(pthread_kill(threads[i], SIGUSR1), 0);
        await(&has_stopped);
    }
    use_library(&pairs[1]);
    is_over = true;
    for (size_t i = 0; i < count; i++)
        CHECK_OK(sem_post(&may_go_on));
    CHECK_OK(sem_post(&may_unlock));

    CHECK_EQ(pthread_join(holder, NULL), 0);
    for (size_t i = 0; i < count; i++)
        CHECK_EQ(pthread_join(threads[i], NULL), 0);
}

static void check_world_with_sockets_stops(void (*handler)(int), bool has_user)
{
    pairs[0] = pair_fast(), pairs[1] = pair_fast();
    check_world_stops(handler, has_user);
    pair_warm_up(&pairs[0]);
    pair_warm_up(&pairs[1]);
}

CASE(collector_stops_a_fork_before_the_first_socket)
{
    check_world_stops(stop_in_handler, false);
}

CASE(collector_stops_a_fork)
{
    check_world_with_sockets_stops(stop_in_handler, false);
}

CASE(collector_stops_a_thread_that_waits_behind_a_fork)
{
    check_world_with_sockets_stops(stop_in_handler, true);
}

CASE(handler_uses_a_socket_during_its_own_threads_fork)
{
    check_world_with_sockets_stops(use_in_handler, false);
}

static void end_process(int signal)
{
    _exit(signal != SIGUSR1);
}

CASE(signal_reaches_a_child_that_has_yet_to_run)
{
    pair_fast();
    handle(SIGUSR1, end_process, 0);
    for (int forks = 0; forks < 50; forks++) {
        pid_t child = CHECK_OK(fork());
        while (child == 0)
            pause();
        CHECK_OK(kill(child, SIGUSR1));
        await_success(child);
    }
}
