#include "fixture.h"

volatile sig_atomic_t signals_seen;

struct pair pair_with_unread(void)
{
    struct pair pair = pair_fast();
    pair_leave_unread(&pair, UNREAD);
    return pair;
}

void ping_pong(struct pair *pair, int rounds)
{
    pair_exchange(pair, rounds, MESSAGE);
}

bool awaits_promotion(int fd, int round)
{
    if (round < BUSY_ROUNDS)
        return true;
    if (round == 30 * BUSY_ROUNDS)
        CHECK_CARRIED(fd, 1, 1);
    return path_expected() != PATH_TCP && (path_fast_sent(fd) == 0 || path_fast_received(fd) == 0);
}

void finish_on_any_path(struct pair *pair)
{
    set_nonblocking(pair->client.fd, false);
    set_nonblocking(pair->server.fd, false);
    pair_drain(pair);
    ping_pong(pair, 3);
    expect_nothing_to_read(pair->client.fd);
    expect_nothing_to_read(pair->server.fd);
}

void finish_fast_again(struct pair *pair)
{
    finish_on_any_path(pair);
    pair_warm_up(pair);
}

void finish_fast(struct pair *pair)
{
    /* Checked before any more traffic, which could promote a demoted connection again. */
    CHECK_PATH(pair->client.fd);
    CHECK_PATH(pair->server.fd);
    finish_fast_again(pair);
}

void deliver(struct end *from, struct end *to, size_t length)
{
    end_send(from, length);
    await_unread(to->fd, from->out.offset - to->in.offset);
}

void fill_until_full(struct end *end)
{
    char buffer[32 * 1024];
    for (;;) {
        stream_fill(&end->out, buffer, sizeof buffer);
        ssize_t sent = send(end->fd, buffer, sizeof buffer, MSG_DONTWAIT);
        if (sent < 0)
            break;
        CHECK_GT(sent, 0);
        end->out.offset += sent;
        CHECK_LT(end->out.offset, 1 << 30);
    }
    CHECK_EQ(errno, EAGAIN);
}

void expect_nothing_to_read(int fd)
{
    char byte;
    CHECK_ERRNO(recv(fd, &byte, 1, MSG_DONTWAIT), EAGAIN);
}

void expect_end_of_file(int fd)
{
    char byte;
    CHECK_EQ(read(fd, &byte, 1), 0);
}

void expect_end_after_kill(int fd)
{
    char byte;
    ssize_t count = read(fd, &byte, 1);
    CHECK(count == 0 || (count == -1 && errno == ECONNRESET && path_is_promoted_rdma()));
    expect_end_of_file(fd);
}

int unread_count(int fd)
{
    int count = -1;
    CHECK_OK(ioctl(fd, FIONREAD, &count));
    return count;
}

void set_nonblocking(int fd, bool enabled)
{
    int flags = CHECK_OK(fcntl(fd, F_GETFL));
    CHECK_OK(fcntl(fd, F_SETFL, enabled ? flags | O_NONBLOCK : flags & ~O_NONBLOCK));
}

void set_option(int fd, int level, int name, int value)
{
    CHECK_OK(setsockopt(fd, level, name, &value, sizeof value));
}

int get_option(int fd, int level, int name)
{
    int value = -1;
    socklen_t length = sizeof value;
    CHECK_OK(getsockopt(fd, level, name, &value, &length));
    CHECK_EQ(length, sizeof value);
    return value;
}

void set_timeout(int fd, int name, int milliseconds)
{
    struct timeval timeout = {milliseconds / 1000, milliseconds % 1000 * 1000};
    CHECK_OK(setsockopt(fd, SOL_SOCKET, name, &timeout, sizeof timeout));
}

short poll_one(int fd, short events, int timeout_ms)
{
    struct pollfd entry = {.fd = fd, .events = events};
    int ready = poll(&entry, 1, timeout_ms);
    CHECK_EQ(ready, entry.revents != 0);
    return entry.revents;
}

static void note_signal(int signal)
{
    (void)signal;
    signals_seen++;
}

void count_signal(int signal, int flags)
{
    CHECK_OK(
        sigaction(signal, &(struct sigaction){.sa_handler = note_signal, .sa_flags = flags}, NULL));
}

void block_signal(int signal)
{
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, signal);
    CHECK_EQ(pthread_sigmask(SIG_BLOCK, &set, NULL), 0);
}

struct deferred {
    pid_t sleeper;
    void (*action)(void *);
    void *argument;
};

static void *run_deferred(void *pointer)
{
    struct deferred deferred = *(struct deferred *)pointer;
    free(pointer);
    await_asleep(deferred.sleeper);
    deferred.action(deferred.argument);
    return NULL;
}

pthread_t once_asleep(void (*action)(void *), void *argument)
{
    struct deferred *deferred = malloc(sizeof *deferred);
    CHECK(deferred);
    *deferred = (struct deferred){gettid(), action, argument};
    pthread_t thread;
    CHECK_EQ(pthread_create(&thread, NULL, run_deferred, deferred), 0);
    return thread;
}

void join(pthread_t thread)
{
    CHECK_EQ(pthread_join(thread, NULL), 0);
}

void send_message(void *end)
{
    end_send(end, MESSAGE);
}

void send_bulk(void *end)
{
    end_send(end, BULK);
}

void receive_bulk(void *end)
{
    end_receive(end, BULK);
}

void drain_pair(void *pair)
{
    pair_drain(pair);
}

void shut_down_writing(void *end)
{
    CHECK_OK(shutdown(((struct end *)end)->fd, SHUT_WR));
}

void interrupt_main_thread(void *unused)
{
    (void)unused;
    CHECK_OK(tgkill(getpid(), getpid(), SIGUSR1));
}
