/* The far end of the connections: one thread that makes the workers' sockets ready. */
#include <sched.h>
#include <string.h>

#include "api.h"
#include "stress.h"

struct driver {
    struct run *run;
    struct random random;
    uint32_t round;
    uint32_t reads_due, writes_due;
};

static void send_bytes(struct driver *driver, int socket, int count)
{
    uint8_t bytes[MAX_WORKERS];
    memset(bytes, (uint8_t)driver->round, count);
    /* One message must wake several readers just as well as several messages do. */
    int piece = random_one_in(&driver->random, 2) ? count : 1;
    for (int sent = 0; sent < count; sent += piece) {
        CHECK_EQ(API(send)(driver->run->sockets[socket], bytes, piece, 0), piece);
    }
    driver->reads_due += count;
}

/* Sends one byte for each reader that watches a chosen socket. */
static void feed_readers(struct driver *driver)
{
    const struct scenario *scenario = &driver->run->scenario;
    struct stage *stage = driver->run->stage;
    if (scenario->readers == 0)
        return;
    int watchers = scenario->readers * scenario->watched / scenario->sockets;
    /* The last round must reach every reader. Sets that overlap are fed at every `watched`th
     * socket, so that no reader has a choice of two. */
    bool everyone = driver->round == stage->last_round || random_one_in(&driver->random, 16);
    jitter(driver->run, &driver->random);
    stage->sent_at = clock_ns();
    if (!everyone) {
        send_bytes(driver, random_below(&driver->random, scenario->sockets), watchers);
        return;
    }
    for (int socket = 0; socket < scenario->sockets; socket += scenario->watched)
        send_bytes(driver, socket, watchers);
}

static void drain(struct driver *driver)
{
    static uint8_t bytes[65536];
    for (uint64_t due = atomic_exchange(&driver->run->stage->bytes_due, 0); due > 0;) {
        ssize_t received = API(recv)(driver->run->sockets[0], bytes, sizeof bytes, 0);
        CHECK(received > 0 && (uint64_t)received <= due);
        CHECK_EQ(bytes[0], (uint8_t)driver->round);
        CHECK(memcmp(bytes, bytes + 1, received - 1) == 0);
        due -= received;
    }
}

static void relieve_writers(struct driver *driver)
{
    jitter(driver->run, &driver->random);
    driver->run->stage->drained_at = clock_ns();
    drain(driver);
}

static void await_readers(struct driver *driver)
{
    counter_await(&driver->run->stage->read, driver->reads_due);
}

static void await_writers(struct driver *driver)
{
    counter_await(&driver->run->stage->written, driver->writes_due);
}

static void await_sleepers(const struct run *run)
{
    /* A writer that finds room early ends its last round, and itself, without sleeping. */
    if (run->stage->last_round != 0)
        return;
    for (int i = 0; i < run->scenario.readers + run->scenario.writers; i++) {
        while (run->stage->threads[i] == 0)
            sched_yield();
        await_asleep(run->stage->threads[i]);
    }
}

/* Each side is in turn left asleep until the other has reported, and then the two race. */
static void play_back_pressure(struct driver *driver)
{
    counter_await(&driver->run->stage->filled, driver->writes_due);
    if (driver->run->scenario.all_asleep)
        await_sleepers(driver->run);
    bool readers_first = random_one_in(&driver->random, 2);
    bool race = random_one_in(&driver->random, 3);
    if (readers_first) {
        feed_readers(driver);
        if (!race)
            await_readers(driver);
        relieve_writers(driver);
    } else {
        relieve_writers(driver);
        if (!race)
            await_writers(driver);
        feed_readers(driver);
    }
}

static void play_round(struct driver *driver)
{
    const struct scenario *scenario = &driver->run->scenario;
    driver->run->stage->drained_at = 0;
    driver->writes_due += scenario->writers + scenario->senders;
    driver->reads_due += driver->run->method == EPOLL_CTL;
    /* In the first round no reader is waiting yet, so its byte is sure to take the fast path. */
    bool early = driver->round == 1 && scenario->writers == 0;
    if (early)
        feed_readers(driver);
    counter_raise(&driver->run->stage->round);
    if (scenario->writers > 0) {
        play_back_pressure(driver);
    } else if (!early) {
        feed_readers(driver);
    }
    await_readers(driver);
    await_writers(driver);
    if (scenario->senders > 0)
        drain(driver);
}

void drive(struct run *run)
{
    int64_t deadline = now_ms() + run->duration_ms;
    struct driver driver = {.run = run, .random = random_seeded(run->seed)};
    while (run->stage->last_round == 0) {
        driver.round++;
        bool late = driver.round >= FEWEST_ROUNDS && now_ms() >= deadline;
        if (driver.round == run->rounds || late)
            run->stage->last_round = driver.round;
        play_round(&driver);
    }
}
