/* A thread that is blocked in one call, and all that it takes to block it and to let it go. */
#pragma once

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "support/support.h"

enum call { RECV, SEND, ACCEPT, CONNECT, POLL, SELECT, EPOLL_WAIT };

/* Defines the cases NAME_recv, NAME_send and so on, which call NAME(call). */
#define FOR_CALL(name, suffix, call) \
    CASE(name##_##suffix)            \
    {                                \
        name(call);                  \
    }
#define FOR_EVERY_CALL(name)         \
    FOR_CALL(name, recv, RECV)       \
    FOR_CALL(name, send, SEND)       \
    FOR_CALL(name, accept, ACCEPT)   \
    FOR_CALL(name, connect, CONNECT) \
    FOR_CALL(name, poll, POLL)       \
    FOR_CALL(name, select, SELECT)   \
    FOR_CALL(name, epoll_wait, EPOLL_WAIT)

enum phase { STARTING, CALLING, RETURNED, JUMPED, CANCELLED };

struct caller {
    enum call call;
    int fd;
    struct end *end;        /* RECV and SEND move one byte of its streams. */
    struct address address; /* Where CONNECT goes. */
    int epoll;
    int timeout_ms; /* For the three waits; 0 is none. */

    pthread_t thread;
    int stat_file, syscall_file;
    int64_t cpu_us_at_call;
    _Atomic enum phase phase;
    sigjmp_buf way_out;
    long result;
    int error;
    unsigned events; /* What POLL or EPOLL_WAIT reported. */
};

struct scene {
    struct caller caller;
    struct pair
        pair; /* Busy in every scene. All calls but ACCEPT and CONNECT use its server end. */
    struct pair other;
    struct caller bystander; /* Polls `other` from beginning to end. */
    pid_t deaf_listener;     /* A stopped process, for CONNECT. */
    int visitor;             /* The connection that lets ACCEPT go. */
};

/* caller.c */

void caller_launch(struct caller *caller);
/* Launches, and returns once the call is asleep, or has spun for long enough to be certainly under
 * way. */
void caller_start(struct caller *caller);
/* The same wait, for a call that must still be blocked. Says whether it is spinning. */
bool caller_await_blocked(struct caller *caller);
void caller_join(struct caller *caller, enum phase expected);
void caller_expect_error(struct caller *caller, int error);
/* The caller whose thread this is, for signal handlers. */
struct caller *caller_self(void);
bool is_wait(enum call call);

/* scene.c */

/* Sets things up so that the call would block. */
void scene_open(struct scene *scene, enum call call);
/* Gives the blocked call what it waits for, and checks that it succeeds. */
void scene_complete(struct scene *scene);
/* For a call that returned without a result: checks that repeating it works, then closes. */
void scene_resume(struct scene *scene);
/* The bystander sleeps undisturbed, can be woken, and its connection is on the expected path. */
void scene_close(struct scene *scene);
/* The scene's own connection never left the expected path, and still works. */
void check_still_fast(struct pair *pair);
void install_handler(int signal, void (*handler)(int), int flags);
struct sigaction action_of(int signal);
