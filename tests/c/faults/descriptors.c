/* Programs that are short of descriptors, or may have a great many. */
#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common.h"

enum { SMALL_LIMIT = 128 };

static int free_below(int limit)
{
    int count = 0;
    for (int fd = 0; fd < limit; fd++)
        count += fcntl(fd, F_GETFD) < 0;
    return count;
}

TAGGED_CASE(twelve_descriptors_are_all_the_programs, "starving")
{
    limit_resource(RLIMIT_NOFILE, 12);
    struct pair pair = pair_connect();
    int left = free_below(12);
    for (int round = 0; round < BUSY_ROUNDS; round++) {
        chatter(&pair, 1);
        CHECK_EQ(free_below(12), left);
    }
    CHECK_REASON(pair.client.fd, "no-resources");
    CHECK_REASON(pair.server.fd, "no-resources");
}

enum opener { OPEN, OPENAT, FOPEN, OPENDIR, SOCKET, ACCEPT, DUP, DUPFD, EPOLL, EVENTFD, PIPE, PAIR };

static bool opens(enum opener opener, int listener)
{
    int two[2];
    switch (opener) {
    case OPEN: return open("/dev/null", O_RDONLY) >= 0;
    case OPENAT: return openat(AT_FDCWD, "/dev/null", O_RDONLY) >= 0;
    case FOPEN: return fopen("/dev/null", "r");
    case OPENDIR: return opendir("/");
    case SOCKET: return socket(AF_INET, SOCK_STREAM, 0) >= 0;
    case ACCEPT: return accept(listener, NULL, NULL) >= 0;
    case DUP: return dup(listener) >= 0;
    case DUPFD: return fcntl(listener, F_DUPFD, 0) >= 0;
    case EPOLL: return epoll_create1(0) >= 0;
    case EVENTFD: return eventfd(0, 0) >= 0;
    case PIPE: return pipe(two) == 0;
    default: return socketpair(AF_UNIX, SOCK_STREAM, 0, two) == 0;
    }
}

TAGGED_CASE(a_waiting_rendezvous_gives_its_descriptor_up, "starving")
{
    int (*unseen_dup)(int) = unhooked("dup");
    limit_resource(RLIMIT_NOFILE, SMALL_LIMIT);
    for (enum opener opener = OPEN; opener <= PAIR; opener++) {
        struct address address;
        int listener = listener_open(&address);
        connect_to(&address);
        struct pair pair = pair_with_plain_server();
        int left = free_below(SMALL_LIMIT);
        chatter(&pair, BUSY_ROUNDS);
        if (path_expected() == PATH_SHM)
            CHECK_EQ(free_below(SMALL_LIMIT), left - 1);

        for (int wanted = opener >= PIPE ? 2 : 1; left > wanted; left--)
            CHECK_OK(unseen_dup(STDERR_FILENO));
        if (!opens(opener, listener))
            FAIL("call %d does not get the last descriptors", opener);
        CHECK_ERRNO(dup(listener), EMFILE);
        chatter(&pair, BUSY_ROUNDS);
        CHECK_REASON(pair.client.fd, "no-resources");
        closefrom(STDERR_FILENO + 1);
    }
}

static atomic_int sleeper;

static void *sleep_in_set(void *set)
{
    struct epoll_event event;
    sleeper = gettid();
    CHECK_EQ(epoll_wait(*(int *)set, &event, 1, -1), 1);
    CHECK_EQ(event.events, EPOLLIN);
    CHECK_EQ(event.data.u64, 7);
    return NULL;
}

TAGGED_CASE(epoll_sleeper_wakes_with_no_descriptor_left, "starving")
{
    limit_resource(RLIMIT_NOFILE, SMALL_LIMIT);
    struct pair pair = pair_fast();
    leave_unread(&pair.client, &pair.server, PING);
    int set = CHECK_OK(epoll_create1(0));
    pthread_t thread;
    CHECK_EQ(pthread_create(&thread, NULL, sleep_in_set, &set), 0);
    while (!sleeper)
        sched_yield();
    await_asleep(sleeper);
    while (dup(STDERR_FILENO) >= 0)
        ;
    struct epoll_event event = {EPOLLIN, {.u64 = 7}};
    CHECK_OK(epoll_ctl(set, EPOLL_CTL_ADD, pair.server.fd, &event));
    CHECK_EQ(pthread_join(thread, NULL), 0);

    pair_drain(&pair);
    CHECK_EQ(epoll_wait(set, &event, 1, 0), 0);
    end_send(&pair.client, PING);
    sleep_in_set(&set);
}

/* Prints what the process uses with one fast connection and one that waits for its peer. */
ROLE(footprint)
{
    struct pair fast = pair_fast(), waiting = pair_with_plain_server();
    chatter(&waiting, BUSY_ROUNDS);
    CHECK_PATH(fast.client.fd);
    FILE *status = fopen("/proc/self/status", "r");
    CHECK(status != NULL);
    for (int letter; (letter = getc(status)) != EOF;)
        putchar(letter);
}
