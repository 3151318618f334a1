/* Duplicating, closing and numbering. */
#include <sys/resource.h>

#include "epoll_set.h"

enum { SPARE_NUMBER = 200, HIGH_NUMBER = 70000 };

static void check_duplicate(struct pair *pair, int copy, int descriptor_flags)
{
    int original = pair->server.fd;
    CHECK_EQ(fcntl(copy, F_GETFD), descriptor_flags);
    for (int turn = 0; turn < 6; turn++) {
        pair->server.fd = turn % 2 ? copy : original;
        end_receive(&pair->server, 10);
        end_send(&pair->server, 10);
    }
    CHECK_OK(close(original));
    CHECK_EQ(poll_one(copy, POLLIN, 0), POLLIN);
    finish_fast(pair);
    CHECK_OK(close(copy));
    expect_end_of_file(pair->client.fd);
}

#define DUPLICATE_CASE(name, call, descriptor_flags)                \
    DIRECT_CASE(name##_shares_the_stream)                           \
    {                                                               \
        struct pair pair = pair_with_unread();                      \
        int fd = pair.server.fd;                                    \
        check_duplicate(&pair, CHECK_OK(call), descriptor_flags);   \
    }

DUPLICATE_CASE(dup, dup(fd), 0)
DUPLICATE_CASE(dup2, dup2(fd, SPARE_NUMBER), 0)
DUPLICATE_CASE(dup3, dup3(fd, SPARE_NUMBER, O_CLOEXEC), FD_CLOEXEC)
DUPLICATE_CASE(f_dupfd, fcntl(fd, F_DUPFD, SPARE_NUMBER), 0)
DUPLICATE_CASE(f_dupfd_cloexec, fcntl(fd, F_DUPFD_CLOEXEC, SPARE_NUMBER), FD_CLOEXEC)
DUPLICATE_CASE(fcntl64_dupfd, fcntl64(fd, F_DUPFD, SPARE_NUMBER), 0)
DUPLICATE_CASE(syscall_dup3, syscall(SYS_dup3, fd, SPARE_NUMBER, 0), 0)

DIRECT_CASE(dup2_onto_itself_changes_nothing)
{
    struct pair pair = pair_with_unread();
    CHECK_EQ(dup2(pair.server.fd, pair.server.fd), pair.server.fd);
    int copy = CHECK_OK(dup(pair.server.fd));
    CHECK_EQ(dup2(copy, pair.server.fd), pair.server.fd);
    CHECK_OK(close(copy));
    finish_fast(&pair);
}

static void expect_closed_cleanly(struct end *peer)
{
    end_receive(peer, UNREAD);
    expect_end_of_file(peer->fd);
    CHECK_CARRIED_UNTIL_RECALL(peer->fd, UNREAD);
}

DIRECT_CASE(dup2_over_a_socket_closes_it)
{
    struct pair replaced = pair_with_unread(), pair = pair_with_unread();
    end_receive(&replaced.server, UNREAD);
    pair.server.fd = CHECK_OK(dup2(pair.server.fd, replaced.server.fd));
    expect_closed_cleanly(&replaced.client);
    finish_fast(&pair);
}

/* Once closed, by whatever call, the number must be free to serve as a pipe. */
static void check_closed_by(int (*close_it)(int fd))
{
    struct pair pair = pair_with_unread();
    int pipes[2];
    CHECK_OK(pipe(pipes));
    CHECK_EQ(dup2(pair.server.fd, SPARE_NUMBER), SPARE_NUMBER);
    CHECK_OK(close(pair.server.fd));
    pair.server.fd = SPARE_NUMBER;
    end_receive(&pair.server, UNREAD);
    CHECK_OK(close_it(SPARE_NUMBER));
    CHECK_ERRNO(send(SPARE_NUMBER, "x", 1, 0), EBADF);
    expect_closed_cleanly(&pair.client);

    CHECK_EQ(fcntl(pipes[1], F_DUPFD, SPARE_NUMBER), SPARE_NUMBER);
    CHECK_EQ(write(SPARE_NUMBER, "x", 1), 1);
    CHECK_EQ(unread_count(pipes[0]), 1);
}

#define CLOSE_CASE(name, call)            \
    static int by_##name(int fd)          \
    {                                     \
        return call;                      \
    }                                     \
    DIRECT_CASE(name##_frees_the_number)  \
    {                                     \
        check_closed_by(by_##name);       \
    }

CLOSE_CASE(close, close(fd))
CLOSE_CASE(close_range, close_range(fd, fd + 1, 0))
CLOSE_CASE(closefrom, (closefrom(fd), 0))
CLOSE_CASE(syscall_close, syscall(SYS_close, fd))
CLOSE_CASE(syscall_close_range, syscall(SYS_close_range, fd, ~0U, 0))

DIRECT_CASE(close_range_can_set_close_on_exec_instead)
{
    struct pair pair = pair_with_unread();
    CHECK_OK(close_range(3, ~0U, CLOSE_RANGE_CLOEXEC));
    CHECK_EQ(fcntl(pair.server.fd, F_GETFD), FD_CLOEXEC);
    finish_fast(&pair);
}

/* Programs sweep away descriptors that they never opened, which may be the library's. */
static void check_survives_sweep(void (*sweep)(int first))
{
    struct pair pair = pair_with_unread();
    int set = set_with(pair.server.fd, EPOLLIN);
    EXPECT_EVENT(set, pair.server.fd, EPOLLIN);
    sweep(MAX(set, MAX(pair.client.fd, pair.server.fd)) + 1);
    end_receive(&pair.server, UNREAD);
    pthread_t writer = once_asleep(send_message, &pair.client);
    AWAIT_EVENT(set, pair.server.fd, EPOLLIN);
    join(writer);
    finish_fast(&pair);
    struct pair later = pair_with_unread();
    finish_fast(&later);
}

static int sweep_limit(void)
{
    return MIN(sysconf(_SC_OPEN_MAX), 32768);
}

static void close_range_from(int first)
{
    CHECK_OK(close_range(first, ~0U, 0));
}

static void close_each(int first)
{
    for (int fd = first, limit = sweep_limit(); fd < limit; fd++)
        close(fd);
}

static void overwrite_each(int first)
{
    for (int fd = first, limit = sweep_limit(); fd < limit; fd++) {
        CHECK_EQ(dup2(STDERR_FILENO, fd), fd);
        CHECK_OK(close(fd));
    }
}

DIRECT_CASE(connection_survives_closefrom_above_it)
{
    check_survives_sweep(closefrom);
}

DIRECT_CASE(connection_survives_close_range_above_it)
{
    check_survives_sweep(close_range_from);
}

DIRECT_CASE(connection_survives_a_close_of_each_other_number)
{
    check_survives_sweep(close_each);
}

DIRECT_CASE(connection_survives_a_dup2_onto_each_other_number)
{
    check_survives_sweep(overwrite_each);
}

DIRECT_CASE(numbers_are_always_the_lowest_free)
{
    closefrom(3);
    struct address address;
    CHECK_EQ(listener_open(&address), 3);
    CHECK_EQ(connect_to(&address), 4);
    CHECK_EQ(accept(3, NULL, NULL), 5);
    struct pair pair = pair_of(4, 5);
    int next = 6;
    /* At every step of the promotion, the next number must be free. */
    for (int round = 0; round < BUSY_ROUNDS / 4; round++) {
        ping_pong(&pair, 1);
        CHECK_EQ(dup(STDERR_FILENO), next);
        CHECK_OK(close(next));
    }
    pair_warm_up(&pair);
    pair_leave_unread(&pair, UNREAD);
    int set = set_with(pair.server.fd, EPOLLPRI);
    CHECK_EQ(set, next++);
    EXPECT_NO_EVENT(set);
    while (next < 100)
        CHECK_EQ(dup(pair.server.fd), next++);
    CHECK_OK(close(3));
    CHECK_EQ(test_socket(0), 3);
    finish_fast(&pair);
}

DIRECT_CASE(select_takes_numbers_past_fd_setsize)
{
    enum { NUMBER = FD_SETSIZE + 70 };
    struct rlimit limit;
    CHECK_OK(getrlimit(RLIMIT_NOFILE, &limit));
    limit.rlim_cur = MAX(limit.rlim_cur, NUMBER + 1);
    CHECK_OK(setrlimit(RLIMIT_NOFILE, &limit));
    struct pair pair = pair_with_unread();
    CHECK_EQ(dup2(pair.server.fd, NUMBER), NUMBER);
    fd_set sets[2] = {0};
    FD_SET(NUMBER - FD_SETSIZE, &sets[1]);
    CHECK_EQ(select(NUMBER + 1, sets, NULL, NULL, NULL), 1);
    CHECK(FD_ISSET(NUMBER - FD_SETSIZE, &sets[1]));
    finish_fast(&pair);
}

/* These raise the hard limit on descriptors. */
#define HIGH_NUMBER_CASE(name) TAGGED_CASE(name, "on-request high-numbers")

static void allow_high_numbers(void)
{
    CHECK_OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){2 * HIGH_NUMBER, 2 * HIGH_NUMBER}));
}

HIGH_NUMBER_CASE(duplicate_past_65536_shares_the_stream)
{
    allow_high_numbers();
    struct pair pair = pair_with_unread();
    check_duplicate(&pair, CHECK_OK(fcntl(pair.server.fd, F_DUPFD, HIGH_NUMBER)), 0);
}

HIGH_NUMBER_CASE(connection_made_past_65536_is_promoted)
{
    allow_high_numbers();
    while (CHECK_OK(dup(STDERR_FILENO)) < HIGH_NUMBER) {
    }
    struct pair pair = pair_with_unread();
    int fd = pair.server.fd, set = set_with(fd, EPOLLIN);
    CHECK_GT(fd, HIGH_NUMBER);
    EXPECT_EVENT(set, fd, EPOLLIN);
    CHECK_EQ(poll_one(fd, POLLIN, 0), POLLIN);
    finish_fast(&pair);
}
