/* Runs one scenario and prints one line about it.
 *
 *   STRESS_ROUNDS         rounds to play (default 200)
 *   STRESS_MILLISECONDS   if set, stop when this time has passed
 *   STRESS_SEED           seed of the jitter and of the driver's choices (default 1)
 *   STRESS_STALL_SECONDS  a round that takes longer has stalled (default 20) */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>

#include "api.h"
#include "stress.h"

/* An emulated device takes this many times longer over a message than shared memory does. */
enum { RDMA_JITTER_SCALE = 20 };

static void report(const struct run *run, bool stalled)
{
    printf("%s rounds=%u stalls=%d worst_delay_us=%llu fast_bytes=%llu seed=%llu\n", case_name(),
           run->stage->round.value - stalled, stalled,
           (unsigned long long)run->stage->worst_delay / 1000, (unsigned long long)run->fast_bytes,
           (unsigned long long)run->seed);
    fflush(stdout);
}

static void close_links(const struct run *run)
{
    for (int i = 0; i < run->scenario.sockets; i++)
        CHECK_OK(API(close)(run->sockets[i]));
}

static void be_driver(struct run *run)
{
    CHECK_OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
    pin_to_cpu(1);
    connect_links(run);
    settle_links(run, true);
    counter_await(&run->stage->ready, 1);
    drive(run);
    counter_raise(&run->stage->finished);
    counter_await(&run->stage->ready, 2);
    settle_links(run, true);
    counter_await(&run->stage->ready, 3);
    close_links(run);
    exit(EXIT_SUCCESS);
}

/* Touches no socket, so it cannot wake the sleeper that it is there to catch. */
static void watch(const struct run *run)
{
    struct stage *stage = run->stage;
    unsigned limit = setting_number("STRESS_STALL_SECONDS", 20), still = 0;
    for (uint32_t seen = 0; !counter_reaches(&stage->finished, 1, 1);) {
        uint32_t round = stage->round.value;
        still = round == seen ? still + 1 : 0;
        seen = round;
        if (still < limit)
            continue;
        report(run, round > 0);
        FAIL("round %u stalled; reports so far: %u read, %u filled, %u written", round,
             stage->read.value, stage->filled.value, stage->written.value);
    }
}

void run_scenario(struct scenario scenario, enum method method)
{
    struct run run = {
        .scenario = scenario,
        .method = method,
        .rounds = setting_number("STRESS_ROUNDS", 200),
        .duration_ms = setting_number("STRESS_MILLISECONDS", UINT32_MAX),
        .seed = setting_number("STRESS_SEED", 1),
        .jitter_scale = path_expected() == PATH_RDMA ? RDMA_JITTER_SCALE : 1,
        .stage = shared_memory(sizeof(struct stage)),
    };
    CHECK_GE(run.rounds, FEWEST_ROUNDS);
    /* A driver and one worker have a CPU each. With more, spinning only keeps the others waiting.
     */
    bool crowded =
        scenario.readers + scenario.writers + scenario.senders > 1 || method == EPOLL_CTL;
    counter_spin_ns = crowded ? 5000 : 200000;
    /* Before any socket exists: a connection that crosses a fork leaves the fast path. */
    pid_t driver = CHECK_OK(fork());
    if (driver == 0)
        be_driver(&run);

    accept_links(&run);
    settle_links(&run, false);
    uint64_t before = path_bytes(&run);
    start_workers(&run);
    counter_raise(&run.stage->ready);
    watch(&run);
    join_workers(&run);
    run.fast_bytes = path_bytes(&run) - before;
    if (path_expected() != PATH_TCP)
        CHECK_GT(run.fast_bytes, 0);
    counter_raise(&run.stage->ready);
    settle_links(&run, false);
    counter_raise(&run.stage->ready);
    close_links(&run);
    await_success(driver);
    report(&run, false);
}
