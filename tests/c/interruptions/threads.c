/* Another thread shuts the socket down, closes it, forks or exits while a call is blocked. */
#include <poll.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "scene.h"

static struct scene scene;
static struct caller *const caller = &scene.caller;

static void shut_down(enum call call)
{
    scene_open(&scene, call);
    caller_start(caller);
    CHECK_OK(shutdown(caller->fd, SHUT_RDWR));
    if (call == SEND) {
        caller_expect_error(caller, EPIPE);
    } else if (call == ACCEPT) {
        caller_expect_error(caller, EINVAL);
    } else if (call == CONNECT) {
        caller_join(caller, RETURNED);
        CHECK_EQ(caller->result, -1);
        /* Kernel versions differ. */
        CHECK(caller->error == ECONNRESET || caller->error == EPIPE);
    } else {
        caller_join(caller, RETURNED);
        CHECK_EQ(caller->result, call == RECV ? 0 : 1);
        if (call == POLL || call == EPOLL_WAIT)
            CHECK_EQ(caller->events, POLLIN | POLLHUP);
    }
    if (call == ACCEPT || call == CONNECT) {
        check_still_fast(&scene.pair);
    } else {
        pair_drain(&scene.pair);
        CHECK_EQ(recv(scene.pair.client.fd, &(char){0}, 1, 0), 0);
    }
    scene_close(&scene);
}
FOR_EVERY_CALL(shut_down)

/* An epoll set holds no reference: the socket goes, and the wait goes on for the rest. */
static void close_under_epoll(void)
{
    CHECK_EQ(recv(scene.pair.client.fd, &(char){0}, 1, 0), 0);
    caller_await_blocked(caller);
    CHECK_OK(epoll_ctl(caller->epoll, EPOLL_CTL_ADD, scene.other.client.fd,
                       &(struct epoll_event){.events = EPOLLOUT}));
    caller_join(caller, RETURNED);
    CHECK_EQ(caller->result, 1);
    CHECK_EQ(caller->events, EPOLLOUT);
}

/* poll and select look the number up again whenever they wake, which may be now or with the byte.
 */
static void close_under_poll(void)
{
    end_send(&scene.pair.client, 1);
    caller_join(caller, RETURNED);
    if (caller->call == POLL) {
        CHECK_EQ(caller->result, 1);
        CHECK_EQ(caller->events, POLLNVAL);
    } else if (caller->result != 1) {
        CHECK_EQ(caller->result, -1);
        CHECK_EQ(caller->error, EBADF);
    }
}

/* A blocked call keeps its socket alive, and is not woken by the close. */
static void close_socket(enum call call)
{
    scene_open(&scene, call);
    caller_start(caller);
    CHECK_OK(close(caller->fd));
    if (call == EPOLL_WAIT) {
        close_under_epoll();
    } else if (is_wait(call)) {
        close_under_poll();
    } else {
        caller_await_blocked(caller);
        scene_complete(&scene);
    }
    if (call == RECV || call == SEND) {
        pair_drain(&scene.pair);
        CHECK_EQ(recv(scene.pair.client.fd, &(char){0}, 1, 0), 0);
    }
    scene_close(&scene);
}
FOR_EVERY_CALL(close_socket)

/* The child has none of the parent's sleepers, and must not count them or share their gate. */
static void be_forked_child(void)
{
    struct scene own;
    scene_open(&own, POLL);
    scene_resume(&own);
    exit(EXIT_SUCCESS);
}

static void fork_beside(enum call call)
{
    scene_open(&scene, call);
    caller_start(caller);
    pid_t child = CHECK_OK(fork());
    if (child == 0)
        be_forked_child();
    await_success(child);
    caller_await_blocked(caller);
    scene_complete(&scene);
    /* The fork moved the connections to TCP. Traffic brings them back to shared memory. */
    end_send(&scene.other.client, 1);
    caller_join(&scene.bystander, RETURNED);
    CHECK_EQ(scene.bystander.events, POLLIN);
    pair_warm_up(&scene.pair);
    pair_warm_up(&scene.other);
    caller_start(&scene.bystander);
    scene_close(&scene);
}
FOR_EVERY_CALL(fork_beside)

/* The case's own exit is the test: it must neither hang, crash nor change the status. */
static void exit_beside(enum call call)
{
    scene_open(&scene, call);
    caller_start(caller);
    CHECK_PATH(scene.pair.server.fd);
    exit(EXIT_SUCCESS);
}
FOR_EVERY_CALL(exit_beside)

static void exit_now(int signal)
{
    (void)signal;
    exit(EXIT_SUCCESS);
}

/* Not async-signal-safe, but it is how many servers answer SIGTERM. */
static void exit_from_handler(enum call call)
{
    scene_open(&scene, call);
    install_handler(SIGTERM, exit_now, 0);
    caller_start(caller);
    CHECK_PATH(scene.pair.server.fd);
    CHECK_EQ(pthread_kill(caller->thread, SIGTERM), 0);
    pthread_join(caller->thread, NULL);
    FAIL("the handler did not end the process");
}
FOR_EVERY_CALL(exit_from_handler)
