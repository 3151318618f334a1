/* Signal masks of waits, interrupted receives and O_ASYNC. */
#include "fixture.h"

static int masked_ppoll(int fd, const sigset_t *mask)
{
    return ppoll(&(struct pollfd){fd, POLLIN, 0}, 1, NULL, mask);
}

static int masked_pselect(int fd, const sigset_t *mask)
{
    fd_set in = {0};
    FD_SET(fd, &in);
    return pselect(fd + 1, &in, NULL, NULL, NULL, mask);
}

static int set_watching(int fd)
{
    int set = CHECK_OK(epoll_create1(0));
    CHECK_OK(epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN}));
    return set;
}

static int masked_epoll_pwait(int fd, const sigset_t *mask)
{
    return epoll_pwait(set_watching(fd), &(struct epoll_event){0}, 1, -1, mask);
}

static int masked_epoll_pwait2(int fd, const sigset_t *mask)
{
    return epoll_pwait2(set_watching(fd), &(struct epoll_event){0}, 1, NULL, mask);
}

static void interrupt_then_send(void *end)
{
    interrupt_main_thread(NULL);
    await_asleep(getpid());
    send_message(end);
}

static void check_mask(int (*wait)(int fd, const sigset_t *mask))
{
    struct pair pair = pair_with_unread();
    sigset_t none, all, after;
    sigemptyset(&none);
    sigfillset(&all);
    count_signal(SIGUSR1, 0);

    end_receive(&pair.server, UNREAD);
    pthread_t other = once_asleep(interrupt_then_send, &pair.client);
    CHECK_EQ(wait(pair.server.fd, &all), 1);
    join(other);
    CHECK_EQ(signals_seen, 1);
    end_receive(&pair.server, MESSAGE);

    block_signal(SIGUSR1);
    raise(SIGUSR1);
    CHECK_EQ(wait(pair.client.fd, &none), 1);
    CHECK_EQ(signals_seen, 1);
    CHECK_ERRNO(wait(pair.server.fd, &none), EINTR);
    CHECK_EQ(signals_seen, 2);
    CHECK_EQ(pthread_sigmask(SIG_BLOCK, NULL, &after), 0);
    CHECK(sigismember(&after, SIGUSR1));
    finish_fast(&pair);
}

DIRECT_CASE(ppoll_applies_its_mask)
{
    check_mask(masked_ppoll);
}

DIRECT_CASE(pselect_applies_its_mask)
{
    check_mask(masked_pselect);
}

DIRECT_CASE(epoll_pwait_applies_its_mask)
{
    check_mask(masked_epoll_pwait);
}

DIRECT_CASE(epoll_pwait2_applies_its_mask)
{
    check_mask(masked_epoll_pwait2);
}

static void check_interrupted_receive(int flags, int timeout_ms)
{
    struct pair pair = pair_with_unread();
    end_receive(&pair.server, UNREAD);
    count_signal(SIGUSR1, flags);
    set_timeout(pair.server.fd, SO_RCVTIMEO, timeout_ms);
    char byte;
    pthread_t other = once_asleep(interrupt_main_thread, NULL);
    CHECK_ERRNO(read(pair.server.fd, &byte, 1), EINTR);
    join(other);
    finish_fast(&pair);
}

DIRECT_CASE(signal_interrupts_a_receive)
{
    check_interrupted_receive(0, 0);
}

DIRECT_CASE(receive_with_a_timeout_is_never_restarted)
{
    check_interrupted_receive(SA_RESTART, LONG_WAIT_MS);
}

DIRECT_CASE(receive_is_restarted_after_a_signal)
{
    struct pair pair = pair_with_unread();
    end_receive(&pair.server, UNREAD);
    count_signal(SIGUSR1, SA_RESTART);
    pthread_t other = once_asleep(interrupt_then_send, &pair.client);
    end_receive(&pair.server, MESSAGE);
    join(other);
    CHECK_EQ(signals_seen, 1);
    finish_fast(&pair);
}

/* The JVM closes a socket so: the number stays taken, and reads as ended. */
static void replace_then_interrupt(void *end)
{
    int ended[2];
    CHECK_OK(socketpair(AF_UNIX, SOCK_STREAM, 0, ended));
    CHECK_OK(close(ended[1]));
    CHECK_OK(dup2(ended[0], ((struct end *)end)->fd));
    interrupt_main_thread(NULL);
}

DIRECT_CASE(receive_on_a_replaced_descriptor_ends_at_a_signal)
{
    for (int restarts = 0; restarts < 2; restarts++) {
        struct pair pair = pair_fast();
        count_signal(SIGUSR1, restarts ? SA_RESTART : 0);
        pthread_t other = once_asleep(replace_then_interrupt, &pair.server);
        if (restarts)
            CHECK_EQ(read(pair.server.fd, &(char){0}, 1), 0);
        else
            CHECK_ERRNO(read(pair.server.fd, &(char){0}, 1), EINTR);
        join(other);
        expect_end_of_file(pair.client.fd);
        pair_close(&pair);
    }
}

static void check_sigio(int (*enable)(int fd))
{
    struct pair pair = pair_with_unread();
    sigset_t sigio;
    sigemptyset(&sigio);
    sigaddset(&sigio, SIGIO);
    block_signal(SIGIO);
    CHECK_OK(fcntl(pair.server.fd, F_SETOWN, getpid()));
    CHECK_OK(enable(pair.server.fd));
    end_receive(&pair.server, UNREAD);
    end_receive(&pair.client, UNREAD);
    for (int round = 0; round < BUSY_ROUNDS; round++) {
        end_send(&pair.client, MESSAGE);
        CHECK_EQ(sigtimedwait(&sigio, NULL, &(struct timespec){LONG_WAIT_MS / 1000, 0}), SIGIO);
        end_receive(&pair.server, MESSAGE);
        end_send(&pair.server, MESSAGE);
        end_receive(&pair.client, MESSAGE);
    }
    finish_on_any_path(&pair);
}

static int enable_by_fcntl(int fd)
{
    return fcntl(fd, F_SETFL, O_ASYNC);
}

static int enable_by_ioctl(int fd)
{
    return ioctl(fd, FIOASYNC, &(int){1});
}

CASE(o_async_signals_every_message)
{
    check_sigio(enable_by_fcntl);
}

CASE(fioasync_signals_every_message)
{
    check_sigio(enable_by_ioctl);
}
