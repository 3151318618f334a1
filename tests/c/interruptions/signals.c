/* A signal or a cancellation reaches a blocked call. */
#include <semaphore.h>
#include <sys/time.h>
#include <unistd.h>

#include "scene.h"

static struct scene scene;
static struct caller *const caller = &scene.caller;
static sem_t handled;

static void note_signal(int signal)
{
    (void)signal;
    sem_post(&handled);
}

static void interrupt_with(void (*handler)(int), int flags)
{
    CHECK_OK(sem_init(&handled, 0, 0));
    install_handler(SIGUSR1, handler, flags);
    caller_start(caller);
    CHECK_EQ(pthread_kill(caller->thread, SIGUSR1), 0);
    CHECK_OK(sem_wait(&handled));
}

static void cancel(enum call call)
{
    scene_open(&scene, call);
    caller_start(caller);
    CHECK_EQ(pthread_cancel(caller->thread), 0);
    caller_join(caller, CANCELLED);
    scene_resume(&scene);
}
FOR_EVERY_CALL(cancel)

/* The cancellation lands anywhere between the way into the call and its sleep. */
static void cancel_early(enum call call)
{
    scene_open(&scene, call);
    struct random random = random_seeded(call);
    for (int round = 0; round < 100; round++) {
        caller_launch(caller);
        while (caller->phase == STARTING)
            sched_yield();
        for (int64_t end = now_us() + random_below(&random, 1 << round % 8); now_us() < end;) {
        }
        CHECK_EQ(pthread_cancel(caller->thread), 0);
        caller_join(caller, CANCELLED);
    }
    scene_resume(&scene);
}
FOR_EVERY_CALL(cancel_early)

static void jump_out(int signal)
{
    note_signal(signal);
    siglongjmp(caller_self()->way_out, 1);
}

static void jump(enum call call)
{
    scene_open(&scene, call);
    interrupt_with(jump_out, SA_RESTART);
    caller_join(caller, JUMPED);
    scene_resume(&scene);
}
FOR_EVERY_CALL(jump)

static void eintr(enum call call)
{
    scene_open(&scene, call);
    interrupt_with(note_signal, 0);
    caller_expect_error(caller, EINTR);
    scene_resume(&scene);
}
FOR_EVERY_CALL(eintr)

/* The three waits are never restarted. */
static void finish_restarted_call(void)
{
    if (is_wait(caller->call)) {
        caller_expect_error(caller, EINTR);
        caller_start(caller);
    }
    caller_await_blocked(caller);
    scene_complete(&scene);
    check_still_fast(&scene.pair);
    scene_close(&scene);
}

static void restart(enum call call)
{
    scene_open(&scene, call);
    interrupt_with(note_signal, SA_RESTART);
    finish_restarted_call();
}
FOR_EVERY_CALL(restart)

static void ignored_signal(enum call call)
{
    scene_open(&scene, call);
    install_handler(SIGUSR1, note_signal, 0);
    install_handler(SIGUSR1, SIG_IGN, 0);
    caller_start(caller);
    CHECK_EQ(pthread_kill(caller->thread, SIGUSR1), 0);
    CHECK_EQ(pthread_kill(caller->thread, SIGWINCH), 0);
    caller_await_blocked(caller);
    scene_complete(&scene);
    check_still_fast(&scene.pair);
    scene_close(&scene);
}
FOR_EVERY_CALL(ignored_signal)

static void set_timeout(int milliseconds)
{
    caller->timeout_ms = milliseconds;
    if (is_wait(caller->call))
        return;
    int option = caller->call == SEND || caller->call == CONNECT ? SO_SNDTIMEO : SO_RCVTIMEO;
    struct timeval limit = {milliseconds / 1000, milliseconds % 1000 * 1000};
    CHECK_OK(setsockopt(caller->fd, SOL_SOCKET, option, &limit, sizeof limit));
}

static void timeout_forbids_restart(enum call call)
{
    scene_open(&scene, call);
    set_timeout(600000);
    interrupt_with(note_signal, SA_RESTART);
    caller_expect_error(caller, EINTR);
    scene_resume(&scene);
}
FOR_EVERY_CALL(timeout_forbids_restart)

static void timeout(enum call call)
{
    /* The kernel counts socket timeouts in ticks, and may begin in the middle of one. */
    const int limit_ms = 60, tick_ms = 10;
    scene_open(&scene, call);
    set_timeout(limit_ms);
    int64_t start = now_ms();
    caller_launch(caller);
    if (is_wait(call)) {
        caller_join(caller, RETURNED);
        CHECK_EQ(caller->result, 0);
    } else {
        caller_expect_error(caller, call == CONNECT ? EINPROGRESS : EAGAIN);
    }
    CHECK_GE(now_ms() - start, limit_ms - tick_ms);
    set_timeout(0);
    scene_resume(&scene);
}
FOR_EVERY_CALL(timeout)

static void write_to_socket(int signal)
{
    int saved_errno = errno;
    if (caller->call == SEND) {
        CHECK_ERRNO(send(caller->fd, "x", 1, MSG_DONTWAIT), EAGAIN);
    } else {
        end_send(&scene.pair.server, 100);
    }
    errno = saved_errno;
    note_signal(signal);
}

static void handler_writes(enum call call)
{
    scene_open(&scene, call);
    interrupt_with(write_to_socket, SA_RESTART);
    if (call != SEND)
        end_receive(&scene.pair.client, 100);
    finish_restarted_call();
}
FOR_EVERY_CALL(handler_writes)

/* Checks that a long RSRS_SPIN_US makes the other cases interrupt a call while it spins. */
TAGGED_CASE(calls_are_caught_spinning, "on-request")
{
    const enum call calls[] = {RECV, POLL, SELECT, EPOLL_WAIT};
    for (size_t i = 0; i < sizeof calls / sizeof *calls; i++) {
        scene_open(&scene, calls[i]);
        CHECK_EQ(pthread_cancel(scene.bystander.thread), 0);
        caller_join(&scene.bystander, CANCELLED);
        caller_start(caller);
        CHECK(caller_await_blocked(caller));
        scene_complete(&scene);
    }
}
