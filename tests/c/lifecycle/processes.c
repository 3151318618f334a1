/* Many processes, alive at once, each get onto the fast path and end well.
 *
 *   TEST_PROCESSES   how many in all (default 64)
 *   TEST_AT_ONCE     how many are alive together (default all) */
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "lifecycle.h"

/* A reader must be awake for the ring to carry its bytes, so only a few talk at a time. */
enum { TALKERS = 4, THREAD_STACK = 256 * 1024 };

struct board {
    struct address address;
    sem_t listening, turn, arrived, all_arrived;
};

static void be_client(struct board *board, long number)
{
    CHECK_OK(sem_wait(&board->turn));
    struct end end = echoed_end(connect_to(&board->address), number);
    warm_up(&end);
    CHECK_OK(sem_post(&board->turn));
    CHECK_OK(sem_post(&board->arrived));

    CHECK_OK(sem_wait(&board->all_arrived));
    round_trip(&end, 1000 + number % 3000);
    CHECK_PATH(end.fd);
    if (number % 2)
        CHECK_OK(close(end.fd));
    exit(EXIT_SUCCESS);
}

/* `echo` fails on anything but a clean end of file, whether the client closed or just exited. */
static void *serve_client(void *argument)
{
    int fd = (intptr_t)argument;
    echo(fd);
    CHECK(path_expected() == PATH_TCP || fast_bytes(fd) > 0);
    CHECK_OK(close(fd));
    return NULL;
}

static void be_server(struct board *board, long total, long at_once)
{
    struct rlimit files;
    CHECK_OK(getrlimit(RLIMIT_NOFILE, &files));
    files.rlim_cur = files.rlim_max;
    CHECK_OK(setrlimit(RLIMIT_NOFILE, &files));
    pthread_attr_t small;
    CHECK_EQ(pthread_attr_init(&small), 0);
    CHECK_EQ(pthread_attr_setstacksize(&small, THREAD_STACK), 0);

    int listener = listener_open(&board->address);
    CHECK_OK(sem_post(&board->listening));
    pthread_t threads[at_once];
    for (long served = 0; served < total; served += at_once) {
        long count = MIN(at_once, total - served);
        for (long i = 0; i < count; i++) {
            intptr_t fd = CHECK_OK(accept(listener, NULL, NULL));
            CHECK_EQ(pthread_create(&threads[i], &small, serve_client, (void *)fd), 0);
        }
        for (long i = 0; i < count; i++)
            CHECK_EQ(pthread_join(threads[i], NULL), 0);
    }
    exit(EXIT_SUCCESS);
}

/* Nobody has been told to end yet, so any child that has is a failure and would hang the rest. */
static void await_arrival(struct board *board)
{
    for (;;) {
        if (sem_timedwait(&board->arrived, &(struct timespec){.tv_sec = time(NULL) + 2}) == 0)
            return;
        if (CHECK_OK(waitpid(-1, NULL, WNOHANG)) > 0)
            FAIL("a process ended before all had arrived");
    }
}

static void run_wave(struct board *board, long first, long count)
{
    pid_t clients[count];
    for (long i = 0; i < count; i++) {
        clients[i] = CHECK_OK(fork());
        if (clients[i] == 0)
            be_client(board, first + i);
    }
    for (long i = 0; i < count; i++)
        await_arrival(board);
    for (long i = 0; i < count; i++)
        CHECK_OK(sem_post(&board->all_arrived));
    for (long i = 0; i < count; i++)
        await_success(clients[i]);
}

CASE(many_processes)
{
    long total = setting_number("TEST_PROCESSES", 64),
         at_once = setting_number("TEST_AT_ONCE", total);
    struct board *board = shared_memory(sizeof *board);
    CHECK_OK(sem_init(&board->listening, true, 0));
    CHECK_OK(sem_init(&board->turn, true, TALKERS));
    CHECK_OK(sem_init(&board->arrived, true, 0));
    CHECK_OK(sem_init(&board->all_arrived, true, 0));
    pid_t server = CHECK_OK(fork());
    if (server == 0)
        be_server(board, total, at_once);
    CHECK_OK(sem_wait(&board->listening));
    for (long done = 0; done < total; done += at_once)
        run_wave(board, done, MIN(at_once, total - done));
    await_success(server);
    printf("processes=%ld at_once=%ld\n", total, at_once);
}
