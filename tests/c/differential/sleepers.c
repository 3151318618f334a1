/* The ring carries bytes to a reader that sleeps, and that sleep ends as it does on TCP. */
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/select.h>

#include "remote.h"

enum { SLEEPS = 20, REQUEST = 64, CROWD = 24 };

static void wait_in_read(int fd)
{
    CHECK_EQ(recv(fd, &(char){0}, 1, MSG_PEEK), 1);
}

static void wait_in_poll(int fd)
{
    struct pollfd two[] = {{fd, POLLIN, 0}, {fd, POLLPRI, 0}};
    CHECK_EQ(poll(two, 2, LONG_WAIT_MS), 1);
}

static void wait_in_select(int fd)
{
    fd_set readable;
    FD_ZERO(&readable);
    FD_SET(fd, &readable);
    CHECK_EQ(select(fd + 1, &readable, NULL, NULL, NULL), 1);
}

static int set_with(int fd, uint32_t events)
{
    int set = CHECK_OK(epoll_create1(0));
    CHECK_OK(epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){events, {.fd = fd}}));
    return set;
}

static void wait_in_epoll(int fd)
{
    static int set;
    struct epoll_event events[2];
    set = set ? set : set_with(fd, EPOLLIN);
    CHECK_EQ(epoll_wait(set, events, 2, LONG_WAIT_MS), 1);
    CHECK_EQ(events[0].data.fd, fd);
}

/* Some messages may take the kernel: those that come while a check is due, or after a long pause. */
static void sleep_for_messages(void (*wait)(int))
{
    struct pair pair = pair_fast();
    uint64_t before = path_fast_received(pair.server.fd);
    for (int sleep = 0; sleep < SLEEPS || (path_expected() == PATH_SHM &&
                                           path_fast_received(pair.server.fd) - before < SLEEPS * MESSAGE);
         sleep++) {
        pthread_t writer = once_asleep(send_message, &pair.client);
        wait(pair.server.fd);
        end_receive(&pair.server, MESSAGE);
        join(writer);
    }
    finish_fast(&pair);
}

LANE_CASE(ring_wakes_a_read)
{
    sleep_for_messages(wait_in_read);
}

LANE_CASE(ring_wakes_a_poll)
{
    sleep_for_messages(wait_in_poll);
}

LANE_CASE(ring_wakes_a_select)
{
    sleep_for_messages(wait_in_select);
}

LANE_CASE(ring_wakes_an_epoll_wait)
{
    sleep_for_messages(wait_in_epoll);
}

static void interrupt_and_send(void *end)
{
    interrupt_main_thread(NULL);
    while (signals_seen == 0)
        sched_yield();
    send_message(end);
}

LANE_CASE(signal_ends_a_sleep_beside_the_ring_unless_it_restarts)
{
    struct pair pair = pair_fast();
    count_signal(SIGUSR1, 0);
    pthread_t thread = once_asleep(interrupt_main_thread, NULL);
    CHECK_ERRNO(read(pair.server.fd, &(char){0}, 1), EINTR);
    join(thread);

    count_signal(SIGUSR1, SA_RESTART);
    pair_warm_up(&pair);
    signals_seen = 0;
    thread = once_asleep(interrupt_and_send, &pair.client);
    wait_in_read(pair.server.fd);
    join(thread);

    pair_warm_up(&pair);
    thread = once_asleep(interrupt_main_thread, NULL);
    CHECK_ERRNO(poll(&(struct pollfd){pair.server.fd, POLLIN, 0}, 1, -1), EINTR);
    join(thread);

    set_timeout(pair.server.fd, SO_RCVTIMEO, LONG_WAIT_MS);
    pair_warm_up(&pair);
    thread = once_asleep(interrupt_main_thread, NULL);
    CHECK_ERRNO(read(pair.server.fd, &(char){0}, 1), EINTR);
    join(thread);
    finish_fast(&pair);
}

LANE_CASE(timeouts_beside_the_ring_are_never_early)
{
    struct pair pair = pair_fast();
    for (int milliseconds = 8; milliseconds <= 64; milliseconds *= 2) {
        set_timeout(pair.server.fd, SO_RCVTIMEO, 0);
        pair_warm_up(&pair);
        int64_t start = now_ms();
        CHECK_EQ(poll_one(pair.server.fd, POLLIN, milliseconds), 0);
        CHECK(now_ms() - start >= milliseconds);

        pair_warm_up(&pair);
        set_timeout(pair.server.fd, SO_RCVTIMEO, milliseconds);
        start = now_ms();
        CHECK_ERRNO(read(pair.server.fd, &(char){0}, 1), EAGAIN);
        /* The kernel counts this one in its own ticks. */
        CHECK(now_ms() - start >= milliseconds - 4);
    }
    set_timeout(pair.server.fd, SO_RCVTIMEO, 0);
    finish_fast(&pair);
}

static _Atomic pid_t reader;

static void *read_for_ever(void *end)
{
    reader = gettid();
    wait_in_read(((struct end *)end)->fd);
    return NULL;
}

LANE_CASE(sleep_beside_the_ring_can_be_cancelled)
{
    struct pair pair = pair_fast();
    pthread_t thread;
    void *result;
    CHECK_EQ(pthread_create(&thread, NULL, read_for_ever, &pair.server), 0);
    while (reader == 0)
        sched_yield();
    await_asleep(reader);
    CHECK_EQ(pthread_cancel(thread), 0);
    CHECK_EQ(pthread_join(thread, &result), 0);
    CHECK(result == PTHREAD_CANCELED);
    finish_fast(&pair);
}

static int count_descriptors(void)
{
    int count = 0;
    for (int fd = 0; fd < MIN(getdtablesize(), 1 << 16); fd++)
        count += syscall(SYS_fcntl, fd, F_GETFD) >= 0;
    return count;
}

LANE_CASE(descriptors_of_ours_do_not_grow_with_connections)
{
    struct pair pairs[CROWD];
    int set = CHECK_OK(epoll_create1(0)), ours_beside_two = 0, before = count_descriptors();
    for (int i = 0; i < CROWD; i++) {
        pairs[i] = pair_fast();
        struct epoll_event event = {EPOLLIN, {.u32 = i}};
        CHECK_OK(epoll_ctl(set, EPOLL_CTL_ADD, pairs[i].server.fd, &event));
        pthread_t writer = once_asleep(send_message, &pairs[i].client);
        CHECK_EQ(epoll_wait(set, &event, 1, LONG_WAIT_MS), 1);
        CHECK_EQ(event.data.u32, i);
        end_receive(&pairs[i].server, MESSAGE);
        join(writer);
        if (i == 1)
            ours_beside_two = count_descriptors() - before - 2 * 2;
    }
    /* The bells and their set may be made only after the first two connections. */
    CHECK(count_descriptors() - before - 2 * CROWD <= ours_beside_two + 4);
    for (int i = 0; i < CROWD; i++)
        finish_fast(&pairs[i]);
}

/* More lanes are ready than one wait checks, and far more than it can report. */
static void take_turns(uint32_t mode)
{
    enum { LANES = 150, ROOM = 7, TURNS = 3 };
    struct pair pairs[LANES];
    int set = CHECK_OK(epoll_create1(0)), reports[LANES] = {0};
    for (int i = 0; i < LANES; i++) {
        pairs[i] = pair_fast();
        struct epoll_event event = {EPOLLIN | mode, {.u32 = i}};
        CHECK_OK(epoll_ctl(set, EPOLL_CTL_ADD, pairs[i].server.fd, &event));
    }
    struct epoll_event events[ROOM];
    CHECK_EQ(epoll_wait(set, events, ROOM, 1), 0);
    for (int i = 0; i < LANES; i++)
        end_send(&pairs[i].client, MESSAGE);
    for (int wait = 0; wait < TURNS * LANES / ROOM; wait++) {
        int count = CHECK_OK(epoll_wait(set, events, ROOM, 0));
        while (count-- > 0)
            reports[events[count].data.u32]++;
    }
    for (int i = 0; i < LANES; i++) {
        CHECK(mode == EPOLLET ? reports[i] == 1 : reports[i] >= 1);
        end_receive(&pairs[i].server, MESSAGE);
    }
    CHECK_EQ(epoll_wait(set, events, ROOM, 0), 0);
    for (int i = 0; i < LANES; i++)
        finish_fast(&pairs[i]);
}

LANE_CASE(small_array_gives_each_of_many_ready_lanes_its_turn)
{
    take_turns(0);
}

LANE_CASE(small_array_gets_each_edge_of_many_lanes_once)
{
    take_turns(EPOLLET);
}

/* The third entry is checked before each wait, and is never ready. */
LANE_CASE(ready_lanes_take_turns_while_another_entry_keeps_changing)
{
    struct pair pairs[] = {pair_fast(), pair_fast(), pair_fast()};
    int set = CHECK_OK(epoll_create1(0)), reports[COUNT(pairs)] = {0};
    for (size_t i = 0; i < COUNT(pairs); i++) {
        struct epoll_event event = {EPOLLIN, {.u32 = i}};
        CHECK_OK(epoll_ctl(set, EPOLL_CTL_ADD, pairs[i].server.fd, &event));
    }
    end_send(&pairs[0].client, MESSAGE);
    end_send(&pairs[1].client, MESSAGE);
    for (int wait = 0; wait < 40; wait++) {
        struct epoll_event event = {EPOLLPRI, {.u32 = 2}};
        CHECK_OK(epoll_ctl(set, EPOLL_CTL_MOD, pairs[2].server.fd, &event));
        CHECK_EQ(epoll_wait(set, &event, 1, LONG_WAIT_MS), 1);
        reports[event.data.u32]++;
    }
    CHECK(reports[0] >= 10 && reports[1] >= 10 && reports[2] == 0);
    for (size_t i = 0; i < COUNT(pairs); i++)
        finish_fast(&pairs[i]);
}

enum { PIPELINED = 2 * 1024 * 1024 / REQUEST };

static void answer_each_request(struct end *end)
{
    end_receive(end, UNREAD);
    for (int request = 0; request < PIPELINED; request++) {
        end_receive(end, REQUEST);
        end_send(end, REQUEST);
    }
}

LANE_CASE(client_writes_all_its_requests_before_it_reads)
{
    struct remote remote = remote_start(answer_each_request);
    for (int request = 0; request < PIPELINED; request++)
        end_send(&remote.end, REQUEST);
    end_receive(&remote.end, UNREAD + PIPELINED * REQUEST);
    CHECK_CARRIED(remote.end.fd, UNREAD, 1);
    remote_finish(&remote);
}

/* How much memory the first segment has. Both ends map the same one. */
static size_t segment_kib(void)
{
    char line[512];
    uintptr_t start = 0, end = 0;
    FILE *maps = fopen("/proc/self/maps", "r");
    while (start == 0 && fgets(line, sizeof line, maps))
        if (strstr(line, "memfd:rsrs"))
            CHECK_EQ(sscanf(line, "%lx-%lx", &start, &end), 2);
    fclose(maps);
    unsigned char is_resident[1024] = {0};
    size_t pages = 0;
    CHECK_OK(mincore((void *)start, end - start, is_resident));
    for (size_t page = 0; page < COUNT(is_resident); page++)
        pages += is_resident[page] & 1;
    return pages * getpagesize() / 1024;
}

LANE_CASE(idle_lane_gives_its_memory_back_in_spite_of_heartbeats)
{
    struct pair pair = pair_fast();
    while (path_expected() == PATH_SHM && segment_kib() < 256) {
        end_send(&pair.client, 200 * 1024);
        end_send(&pair.server, 200 * 1024);
        pair_warm_up(&pair);
    }
    while (segment_kib() > 64) {
        usleep(SHORT_WAIT_MS * 1000);
        ping_pong(&pair, 1);
    }
    finish_fast(&pair);
}

LANE_CASE(idle_lane_gives_its_memory_back_after_a_slow_reader_has_caught_up)
{
    struct pair pair = pair_fast();
    do {
        pair_warm_up(&pair);
        end_send(&pair.client, 200 * 1024);
    } while (path_expected() == PATH_SHM && segment_kib() < 128);
    CHECK_EQ(unseen_poll(pair.server.fd, POLLIN, LONG_WAIT_MS), POLLIN);
    pair_drain(&pair);
    while (segment_kib() > 64)
        usleep(SHORT_WAIT_MS * 1000);
    finish_fast(&pair);
}

static _Atomic bool is_over;

static void *play_until_over(void *pair)
{
    while (!is_over)
        ping_pong(pair, 1);
    return NULL;
}

/* A fork holds no socket's lock, so the child must free those that other threads had just taken. */
LANE_CASE(child_can_use_sockets_that_threads_were_busy_with)
{
    struct pair pairs[4];
    pthread_t threads[COUNT(pairs)];
    for (size_t i = 0; i < COUNT(pairs); i++) {
        pairs[i] = pair_fast();
        CHECK_EQ(pthread_create(&threads[i], NULL, play_until_over, &pairs[i]), 0);
    }
    for (int child = 0; child < 200; child++)
        await_success(IN_CHILD({
            for (size_t i = 0; i < COUNT(pairs); i++)
                pair_close(&pairs[i]);
        }));
    is_over = true;
    for (size_t i = 0; i < COUNT(pairs); i++) {
        join(threads[i]);
        finish_fast_again(&pairs[i]);
    }
}

DIRECT_REGRESSION(poll_takes_as_many_entries_as_the_limit_on_descriptors)
{
    static struct pollfd fds[1024];
    CHECK_OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){COUNT(fds), COUNT(fds)}));
    struct pair pair = pair_fast();
    for (size_t i = 0; i < COUNT(fds); i++)
        fds[i] = (struct pollfd){i == 0 ? pair.server.fd : -1, POLLIN, 0};
    pthread_t writer = once_asleep(send_message, &pair.client);
    CHECK_EQ(poll(fds, COUNT(fds), LONG_WAIT_MS), 1);
    join(writer);
    finish_fast(&pair);
}
