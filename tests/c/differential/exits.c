/* On Linux an exit ends the other threads in mid-call, so none of them sees a connection end. */
#include "epoll_set.h"
#include "remote.h"

enum { FLUSH_MS = 300 };

static void *write_for_ever(void *fd)
{
    for (;;)
        CHECK_EQ(write((intptr_t)fd, "w", 1), 1);
    return NULL;
}

static void *read_for_ever(void *fd)
{
    for (;;)
        CHECK_EQ(read((intptr_t)fd, &(char){0}, 1), 1);
    return NULL;
}

static void *poll_for_trouble(void *fd)
{
    FAIL("poll reported %#x", poll_one((intptr_t)fd, POLLRDHUP, -1));
}

static void *epoll_for_trouble(void *fd)
{
    struct epoll_event event;
    CHECK_EQ(epoll_wait(set_with((intptr_t)fd, EPOLLRDHUP), &event, 1, -1), 1);
    FAIL("epoll_wait reported %#x", event.events);
}

/* exit flushes streams after the last of its handlers, which gives the threads time to notice. */
static ssize_t flush_slowly(void *unused, const char *bytes, size_t length)
{
    (void)unused, (void)bytes;
    usleep(FLUSH_MS * 1000);
    return length;
}

static void exit_beside_busy_threads(struct end *end)
{
    void *(*const bodies[])(void *) = {write_for_ever, write_for_ever,   write_for_ever,
                                       read_for_ever,  poll_for_trouble, epoll_for_trouble};
    end_receive(end, UNREAD);
    CHECK_PATH(end->fd);
    CHECK_CARRIED(end->fd, UNREAD, UNREAD);
    for (size_t index = 0; index < COUNT(bodies); index++)
        CHECK_EQ(pthread_create(&(pthread_t){0}, NULL, bodies[index], (void *)(intptr_t)end->fd), 0);
    usleep(SHORT_WAIT_MS * 1000);
    FILE *stream = fopencookie(NULL, "w", (cookie_io_functions_t){.write = flush_slowly});
    CHECK(stream && fputc('x', stream) == 'x');
}

DIRECT_REGRESSION(exit_shows_other_threads_no_error)
{
    static char buffer[64 * 1024];
    struct remote remote = remote_start(exit_beside_busy_threads);
    end_receive(&remote.end, UNREAD);
    while (read(remote.end.fd, buffer, sizeof buffer) > 0) {
    }
    CHECK_OK(close(remote.end.fd));
    await_success(remote.process);
}

static pthread_mutex_t output_lock = PTHREAD_MUTEX_INITIALIZER;

static void *write_under_the_lock(void *fd)
{
    for (;;) {
        CHECK_EQ(pthread_mutex_lock(&output_lock), 0);
        send((intptr_t)fd, "w", 1, MSG_NOSIGNAL);
        CHECK_EQ(pthread_mutex_unlock(&output_lock), 0);
        usleep(1);
    }
    return NULL;
}

static ssize_t flush_under_the_lock(void *unused, const char *bytes, size_t length)
{
    flush_slowly(unused, bytes, length);
    CHECK_EQ(pthread_mutex_lock(&output_lock), 0);
    return length;
}

static void exit_beside_a_thread_that_holds_a_lock(struct end *end)
{
    end_receive(end, UNREAD);
    CHECK_PATH(end->fd);
    void *fd = (void *)(intptr_t)end->fd;
    CHECK_EQ(pthread_create(&(pthread_t){0}, NULL, write_under_the_lock, fd), 0);
    FILE *stream = fopencookie(NULL, "w", (cookie_io_functions_t){.write = flush_under_the_lock});
    CHECK(stream && fputc('x', stream) == 'x');
}

DIRECT_REGRESSION(exit_ends_although_its_flush_needs_a_thread_that_is_in_a_send)
{
    static char buffer[64 * 1024];
    struct remote remote = remote_start(exit_beside_a_thread_that_holds_a_lock);
    end_receive(&remote.end, UNREAD);
    while (read(remote.end.fd, buffer, sizeof buffer) > 0) {
    }
    CHECK_OK(close(remote.end.fd));
    await_success(remote.process);
}
