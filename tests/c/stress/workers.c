/* The threads under test. Every byte of a round holds the round's number. */
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <string.h>
#include <sys/resource.h>

#include "api.h"
#include "stress.h"

/* Small writes use up the ring's records, which is far cheaper than using up its bytes. */
enum { SMALL_WRITES = 130, SMALL_WRITE = 8, LARGE_WRITE = 16384 };

struct worker {
    struct run *run;
    int index;
    struct random random;
    struct waiter waiter;
    pthread_t thread;
};

static struct worker workers[MAX_WORKERS], controller;

static int waiter_count(const struct run *run)
{
    return run->scenario.readers + run->scenario.writers;
}

static int data_flags(const struct run *run)
{
    return run->method == BLOCKING ? 0 : MSG_DONTWAIT;
}

static void note_delay(struct stage *stage, uint64_t since)
{
    if (since == 0)
        return;
    uint64_t delay = clock_ns() - since, worst = stage->worst_delay;
    while (delay > worst && !atomic_compare_exchange_weak(&stage->worst_delay, &worst, delay)) {
    }
}

/* One event wakes both a reader and a writer. On one CPU, with the reader yielding to all, the
 * writer takes the event first and the reader's poll finds nothing: only the gate can end it. */
static void line_up(bool last)
{
    pin_to_cpu(0);
    if (!last)
        return;
    CHECK_EQ(sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){0}), 0);
    CHECK_EQ(setpriority(PRIO_PROCESS, gettid(), 19), 0);
}

static void enter(struct worker *worker)
{
    if (worker->run->scenario.all_asleep)
        line_up(!worker->waiter.writing);
    /* A reader spins only while the driver is on another CPU. */
    if (waiter_count(worker->run) == 1)
        pin_to_cpu(0);
    worker->run->stage->threads[worker->index] = gettid();
}

/* Waits for the round after `round`. False when there is none. */
static bool await_next_round(struct worker *worker, uint32_t round)
{
    struct stage *stage = worker->run->stage;
    if (round != 0 && round == stage->last_round)
        return false;
    counter_await(&stage->round, round + 1);
    jitter(worker->run, &worker->random);
    return true;
}

/* A worker can wake while it is still being armed, and must not disarm half of its sockets. */
static pthread_mutex_t arming = PTHREAD_MUTEX_INITIALIZER;

static void hand_to_controller(struct worker *worker)
{
    if (worker->run->method != EPOLL_CTL)
        return;
    pthread_mutex_lock(&arming);
    waiter_disarm(&worker->waiter, random_one_in(&worker->random, 2));
    pthread_mutex_unlock(&arming);
}

static void *control(void *argument)
{
    struct worker *self = argument;
    for (uint32_t round = 0; await_next_round(self, round); round++) {
        for (int i = 0; i < waiter_count(self->run); i++) {
            if (!workers[i].waiter.disarmed)
                continue;
            pthread_mutex_lock(&arming);
            waiter_arm(&workers[i].waiter);
            pthread_mutex_unlock(&arming);
        }
        counter_raise(&self->run->stage->read);
    }
    return NULL;
}

/* A reader whose sockets get no byte stays in its wait, so it may skip rounds. */
static void *read_rounds(void *argument)
{
    struct worker *self = argument;
    struct run *run = self->run;
    enter(self);
    for (uint32_t round = 0; await_next_round(self, round);) {
        uint8_t byte;
        ssize_t received;
        while ((received = API(recv)(waiter_wait(&self->waiter), &byte, 1, data_flags(run))) < 0) {
            CHECK_EQ(errno, EAGAIN);
            /* Only another reader can take a byte that a wait has announced. */
            CHECK(run->method != BLOCKING && run->scenario.readers > 1);
        }
        note_delay(run->stage, run->stage->sent_at);
        round = run->stage->round.value;
        CHECK_EQ(received, 1);
        CHECK_EQ(byte, (uint8_t)round);
        hand_to_controller(self);
        counter_raise(&run->stage->read);
    }
    return NULL;
}

static uint64_t fill(int socket, const uint8_t *bytes)
{
    uint64_t total = 0;
    for (int writes = path_expected() == PATH_SHM ? 0 : SMALL_WRITES;; writes++) {
        ssize_t sent = API(send)(socket, bytes, writes < SMALL_WRITES ? SMALL_WRITE : LARGE_WRITE,
                                 MSG_DONTWAIT);
        if (sent < 0)
            break;
        total += sent;
    }
    CHECK_EQ(errno, EAGAIN);
    return total;
}

static void *write_rounds(void *argument)
{
    struct worker *self = argument;
    struct run *run = self->run;
    uint8_t bytes[LARGE_WRITE];
    enter(self);
    for (uint32_t round = 0; await_next_round(self, round); round++) {
        memset(bytes, (uint8_t)(round + 1), sizeof bytes);
        run->stage->bytes_due += fill(run->sockets[0], bytes) + 1;
        counter_raise(&run->stage->filled);
        ssize_t sent;
        while ((sent = API(send)(waiter_wait(&self->waiter), bytes, 1, data_flags(run))) < 0) {
            CHECK_EQ(errno, EAGAIN);
            CHECK(run->method != BLOCKING);
        }
        note_delay(run->stage, run->stage->drained_at);
        CHECK_EQ(sent, 1);
        hand_to_controller(self);
        counter_raise(&run->stage->written);
    }
    return NULL;
}

/* A plain send processes completions too, and so may take the one that a reader is waiting for. */
static void *send_rounds(void *argument)
{
    struct worker *self = argument;
    for (uint32_t round = 0; await_next_round(self, round); round++) {
        uint8_t byte = round + 1;
        CHECK_EQ(API(send)(self->run->sockets[0], &byte, 1, 0), 1);
        self->run->stage->bytes_due++;
        counter_raise(&self->run->stage->written);
    }
    return NULL;
}

static void start(struct worker *worker, struct run *run, int index, void *(*role)(void *))
{
    worker->run = run;
    worker->index = index;
    worker->random = random_seeded(run->seed + ((uint64_t)(index + 1) << 32));
    CHECK_EQ(pthread_create(&worker->thread, NULL, role, worker), 0);
}

void start_workers(struct run *run)
{
    const struct scenario *scenario = &run->scenario;
    for (int i = 0; i < waiter_count(run); i++) {
        struct waiter *waiter = &workers[i].waiter;
        bool writing = i >= scenario->readers;
        *waiter = (struct waiter){
            .method = run->method, .writing = writing, .count = writing ? 1 : scenario->watched};
        for (int n = 0; n < waiter->count; n++) {
            waiter->sockets[n] = run->sockets[writing ? 0 : (i + n) % scenario->sockets];
        }
        waiter_open(waiter);
        start(&workers[i], run, i, writing ? write_rounds : read_rounds);
    }
    for (int i = waiter_count(run); i < waiter_count(run) + scenario->senders; i++) {
        start(&workers[i], run, i, send_rounds);
    }
    if (run->method == EPOLL_CTL)
        start(&controller, run, MAX_WORKERS, control);
}

void join_workers(struct run *run)
{
    if (run->method == EPOLL_CTL)
        CHECK_EQ(pthread_join(controller.thread, NULL), 0);
    for (int i = 0; i < waiter_count(run) + run->scenario.senders; i++) {
        CHECK_EQ(pthread_join(workers[i].thread, NULL), 0);
        if (i < waiter_count(run))
            waiter_close(&workers[i].waiter);
    }
}
