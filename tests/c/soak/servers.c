#include <pthread.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "soak.h"

enum { WAKE_UPS_PER_FORK = 5000 };

static int listener;
static atomic_long *closed;
/* The client's end and the event server's. */
static int control[2];

static int accept_client(void)
{
    return CHECK_OK(accept(listener, NULL, NULL));
}

/* False once the client has gone, in whatever way, and the socket is closed. */
static bool echo_once(int fd, int flags)
{
    char bytes[LARGEST_MESSAGE];
    ssize_t count = recv(fd, bytes, sizeof bytes, flags);
    if (count < 0 && errno == EAGAIN && flags == MSG_DONTWAIT)
        return true;
    for (ssize_t done = 0, sent; done < count; done += sent)
        if ((sent = send(fd, bytes + done, count - done, MSG_NOSIGNAL)) < 0)
            count = -1;
    if (count > 0)
        return true;
    CHECK(count == 0 || errno == ECONNRESET || errno == EPIPE);
    CHECK_OK(close(fd));
    ++*closed;
    return false;
}

static void watch(int set, int fd)
{
    CHECK_OK(epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {.fd = fd}}));
}

static void tell(int fd)
{
    CHECK_EQ(write(fd, "", 1), 1);
}

static void hear(int fd)
{
    CHECK_EQ(read(fd, &(char){0}, 1), 1);
}

void pause_event_server(void)
{
    tell(control[0]);
    hear(control[0]);
}

void fork_and_resume_event_server(void)
{
    tell(control[0]);
}

static void pause_and_fork(void)
{
    hear(control[1]);
    tell(control[1]);
    hear(control[1]);
    fork_briefly();
}

static void run_event_loop(void)
{
    int set = CHECK_OK(epoll_create1(0));
    watch(set, listener);
    watch(set, control[1]);
    for (unsigned wake_ups = 1;; wake_ups++) {
        struct epoll_event events[MOST_CONNECTIONS];
        int count = CHECK_OK(epoll_wait(set, events, MOST_CONNECTIONS, -1));
        for (int i = 0; i < count; i++) {
            if (events[i].data.fd == listener)
                watch(set, accept_client());
            else if (events[i].data.fd == control[1])
                pause_and_fork();
            else
                echo_once(events[i].data.fd, MSG_DONTWAIT);
        }
        if (wake_ups % WAKE_UPS_PER_FORK == 0)
            fork_briefly();
    }
}

static void *serve_clients(void *unused)
{
    for (;;)
        for (int fd = accept_client(); echo_once(fd, 0);)
            ;
    return unused;
}

static void run_threads(void)
{
    for (int i = 0; i < MOST_CONNECTIONS; i++)
        CHECK_EQ(pthread_create(&(pthread_t){0}, NULL, serve_clients, NULL), 0);
    serve_clients(NULL);
}

static struct server start(void (*run)(void))
{
    struct server server = {.closed = closed = shared_memory(sizeof *closed)};
    listener = listener_open(&server.address);
    if ((server.pid = CHECK_OK(fork())) == 0)
        run();
    CHECK_OK(close(listener));
    return server;
}

struct server start_event_server(void)
{
    CHECK_OK(socketpair(AF_UNIX, SOCK_STREAM, 0, control));
    return start(run_event_loop);
}

struct server start_threaded_server(void)
{
    return start(run_threads);
}
