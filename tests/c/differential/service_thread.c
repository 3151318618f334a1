/* The library's own thread must not show. */
#include <linux/capability.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "remote.h"

static int thread_count(void)
{
    struct stat status;
    CHECK_OK(stat("/proc/self/task", &status));
    return status.st_nlink - 2;
}

/* Bytes that are unread keep the thread running. */
static struct pair pair_with_service_thread(void)
{
    struct pair pair = pair_with_unread();
    CHECK_EQ(thread_count(), path_expected() == PATH_SHM ? 2 : 1);
    return pair;
}

static void check_stopped_for(void (*call)(void))
{
    for (int round = 0; round < 20; round++) {
        struct pair pair = pair_with_service_thread();
        call();
        CHECK_EQ(thread_count(), 1);
        finish_fast(&pair);
        pair_close(&pair);
    }
}

#define STOPPING_CASE(name, call)                       \
    static void call_##name(void)                       \
    {                                                   \
        call;                                           \
    }                                                   \
    LANE_CASE(no_second_thread_is_left_after_##name)    \
    {                                                   \
        check_stopped_for(call_##name);                 \
    }

static void set_own_capabilities(void)
{
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct sets[2];
    CHECK_OK(syscall(SYS_capget, &header, sets));
    CHECK_OK(syscall(SYS_capset, &header, sets));
}

/* Unsharing the memory fails beside another thread, like unsharing the user namespace. */
STOPPING_CASE(unshare, CHECK_OK(unshare(CLONE_VM)))
STOPPING_CASE(unshare_by_syscall, CHECK_OK(syscall(SYS_unshare, CLONE_VM)))
STOPPING_CASE(fork, await_success(IN_CHILD(CHECK_EQ(thread_count(), 1))))
STOPPING_CASE(setns, CHECK_ERRNO(setns(-1, 0), EBADF))
STOPPING_CASE(setuid, CHECK_OK(setuid(getuid())))
STOPPING_CASE(setresgid, CHECK_OK(setresgid(-1, -1, -1)))
STOPPING_CASE(capset, set_own_capabilities())
STOPPING_CASE(landlock, CHECK_LT(syscall(SYS_landlock_restrict_self, -1, 0), 0))

/* A thread that starts afterwards inherits the flag. */
LANE_CASE(no_thread_is_left_that_may_gain_privileges)
{
    struct pair pair = pair_with_service_thread();
    CHECK_OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    CHECK_EQ(thread_count(), 1);
    finish_fast(&pair);
}

/* glibc aborts if a change of group succeeds in one thread and fails in another. */
TAGGED_CASE(capabilities_are_kept_through_setuid, "on-request root")
{
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct sets[2] = {{1 << CAP_SETGID, 1 << CAP_SETGID, 0}};
    struct pair pair = pair_with_service_thread();
    CHECK_OK(prctl(PR_SET_KEEPCAPS, 1));
    finish_fast(&pair);
    CHECK_OK(setuid(54321));
    finish_fast(&pair);
    CHECK_OK(syscall(SYS_capset, &header, sets));
    finish_fast(&pair);
    CHECK_OK(setgid(54321));
    finish_fast(&pair);
}

LANE_CASE(signal_that_the_program_blocks_stays_pending)
{
    struct pair pair = pair_with_service_thread();
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGTERM);
    block_signal(SIGTERM);
    CHECK_OK(kill(getpid(), SIGTERM));
    usleep(SHORT_WAIT_MS * 1000);
    CHECK_EQ(sigwaitinfo(&set, NULL), SIGTERM);
    finish_fast(&pair);
}

static void end_the_main_thread(struct end *end)
{
    end_receive(end, UNREAD);
    pthread_exit(NULL);
}

LANE_CASE(process_ends_when_its_main_thread_does)
{
    struct remote remote = remote_start(end_the_main_thread);
    await_success(remote.process);
    unseen_stream_read(&remote.end.in, remote.end.fd, UNREAD);
    expect_end_of_file(remote.end.fd);
}

LANE_CASE(idle_process_has_no_thread_of_ours)
{
    struct pair pair = pair_with_service_thread();
    pair_drain(&pair);
    while (thread_count() != 1)
        usleep(SHORT_WAIT_MS * 1000);
    finish_fast(&pair);
}

static struct pair handlers_pair;

static void play_in_a_handler(int signal)
{
    (void)signal;
    ping_pong(&handlers_pair, BUSY_ROUNDS);
}

LANE_CASE(signal_handler_starts_no_thread)
{
    handlers_pair = pair_fast();
    CHECK_OK(unshare(CLONE_VM));
    signal(SIGUSR1, play_in_a_handler);
    raise(SIGUSR1);
    CHECK_EQ(thread_count(), 1);
    finish_fast(&handlers_pair);
}

LANE_CASE(process_that_is_short_of_tasks_stays_on_tcp)
{
    CHECK_OK(setrlimit(RLIMIT_NPROC, &(struct rlimit){8, 8}));
    struct pair pair = pair_connect();
    ping_pong(&pair, BUSY_ROUNDS);
    CHECK_EQ(thread_count(), 1);
    CHECK_EQ(path_fast_sent(pair.client.fd), 0);
    CHECK(path_expected() != PATH_SHM || strcmp(path_info(pair.client.fd).reason, "no-resources") == 0);
}

static void forbid_new_tasks(struct end *end)
{
    CHECK_OK(unshare(CLONE_VM)); /* ends the thread that the warm-up has started */
    CHECK_OK(setrlimit(RLIMIT_NPROC, &(struct rlimit){0, 0}));
    usleep(10 * SHORT_WAIT_MS * 1000);
    uint64_t before = path_fast_sent(end->fd);
    end_receive(end, UNREAD);
    for (int round = 0; round < BUSY_ROUNDS; round++) {
        end_send(end, MESSAGE);
        end_receive(end, MESSAGE);
    }
    CHECK(path_expected() != PATH_SHM || path_fast_sent(end->fd) > before);
    pthread_exit(NULL);
}

/* HAProxy sets that limit at its start. */
LANE_CASE(process_that_forbids_itself_new_tasks_is_fast_and_ends_with_its_last_thread)
{
    struct remote remote = remote_start(forbid_new_tasks);
    end_receive(&remote.end, UNREAD);
    for (int round = 0; round < BUSY_ROUNDS; round++) {
        end_receive(&remote.end, MESSAGE);
        end_send(&remote.end, MESSAGE);
    }
    remote_finish(&remote);
}

static void *count_through_the_socket(void *end)
{
    for (int round = 0; round < 20 * BUSY_ROUNDS; round++)
        CHECK_EQ(write(((struct end *)end)->fd, "x", 1), 1);
    return NULL;
}

/* Until then the main thread takes the library's locks without atomic instructions. */
LANE_CASE(first_thread_of_the_program_joins_a_busy_one)
{
    for (int trial = 0; trial < 20; trial++)
        await_success(IN_CHILD({
            static char bytes[40 * BUSY_ROUNDS];
            struct pair pair = pair_fast();
            pthread_t thread;
            CHECK_EQ(pthread_create(&thread, NULL, count_through_the_socket, &pair.client), 0);
            count_through_the_socket(&pair.client);
            join(thread);
            CHECK_CARRIED(pair.client.fd, BUSY_ROUNDS, 0);
            CHECK_EQ(recv(pair.server.fd, bytes, sizeof bytes, MSG_WAITALL), sizeof bytes);
            expect_nothing_to_read(pair.server.fd);
        }));
}
