#include "driver.h"

#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "world.h"

enum {
    HANG_SECONDS = 15,
    /* Only guides the search: the result is run once more under the full limit. */
    HANG_SECONDS_WHILE_SHRINKING = 1,
    SHRINK_LIMIT_MS = 60000,
    /* A failure may depend on timing, so a candidate gets several chances to show it. */
    CHANCES = 3,
    LEAST_PERCENT_OF_SEQUENCES_FAST = 50,
    LEAST_PERCENT_OF_SENDS_FAST = 15,
};

static int64_t shrink_deadline;

static void print_place(void)
{
    const struct sequence *sequence = world->sequence;
    if (world->next_step == 0 || world->next_step > sequence->length) {
        fputs("  while connecting, or reading what was left at the end\n", stderr);
        return;
    }
    fprintf(stderr, "  at step %zu: ", world->next_step);
    step_print(&sequence->steps[world->next_step - 1], stderr);
    fputc('\n', stderr);
}

static void report_hang(int signal)
{
    (void)signal;
    FAIL("hung");
}

/* Returns 0 in the worker. */
static pid_t start_worker(unsigned hang_seconds, bool quiet)
{
    if (!world)
        world = shared_memory(sizeof *world);
    *world = (struct world){.hang_seconds = hang_seconds};
    fflush(NULL);
    pid_t worker = CHECK_OK(fork());
    if (worker == 0) {
        CHECK_OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
        if (quiet)
            CHECK_OK(dup2(CHECK_OK(open("/dev/null", O_WRONLY)), STDERR_FILENO));
        signal(SIGPIPE, SIG_IGN);
        signal(SIGALRM, report_hang);
        check_failure_hook = print_place;
    }
    return worker;
}

static bool worker_failed(pid_t worker, bool quiet)
{
    int status;
    CHECK_EQ(waitpid(worker, &status, 0), worker);
    if (WIFSIGNALED(status) && !quiet)
        fprintf(stderr, "ended by: %s\n", strsignal(WTERMSIG(status)));
    if (status != 0) {
        /* Children that the worker left behind may still write to the old one. */
        world = NULL;
    }
    return status != 0;
}

static bool fails(const struct sequence *sequence, unsigned hang_seconds, bool quiet)
{
    pid_t worker = start_worker(hang_seconds, quiet);
    if (worker == 0) {
        for (int chance = 0; chance < CHANCES; chance++)
            world_run(sequence);
        exit(EXIT_SUCCESS);
    }
    return worker_failed(worker, quiet);
}

static bool candidate_fails(const struct sequence *sequence)
{
    /* In a busy guest even an empty sequence can take a second. */
    unsigned limit = path_expected() == PATH_RDMA ? HANG_SECONDS : HANG_SECONDS_WHILE_SHRINKING;
    return now_ms() < shrink_deadline && fails(sequence, limit, true);
}

bool shrink_failure(struct sequence *sequence, int64_t deadline_ms)
{
    shrink_deadline = deadline_ms;
    if (!candidate_fails(sequence))
        return false;
    sequence_shrink(sequence, candidate_fails);
    return true;
}

void run_sequence(const struct sequence *sequence)
{
    if (fails(sequence, HANG_SECONDS, false))
        exit(EXIT_FAILURE);
}

static void report_failure(uint64_t seed)
{
    struct sequence sequence = sequence_generate(seed);
    fprintf(stderr, "seed %" PRIu64 " failed. Replay it with: --role seeds %" PRIu64 " 1\n", seed,
            seed);
    bool shrunk = shrink_failure(&sequence, now_ms() + SHRINK_LIMIT_MS);
    fputs(shrunk ? "Shrunk, for regressions.c or --role replay:\n"
                 : "It did not fail again alone:\n",
          stderr);
    fprintf(stderr, "REGRESSION(seed_%" PRIu64 ", \"", seed);
    sequence_print(&sequence, stderr);
    fputs("\")\n", stderr);
    if (shrunk && !fails(&sequence, HANG_SECONDS, false))
        fputs("The shrunk sequence does not fail every time.\n", stderr);
    exit(EXIT_FAILURE);
}

static void report_success(const struct totals *totals, uint64_t count)
{
    printf("%" PRIu64 " sequences, %" PRIu64 " steps, no difference\n", totals->sequences,
           totals->steps);
    printf("fast path: %" PRIu64 " sequences, %" PRIu64 " of %" PRIu64 " sends, %" PRIu64
           " of %" PRIu64 " bytes\n",
           totals->fast_sequences, totals->fast_sends, totals->sends, totals->fast_bytes,
           totals->bytes);
    fflush(stdout);
    CHECK_EQ(totals->sequences, count);
    /* A few sequences are too small a sample. */
    if (path_expected() != PATH_TCP && count >= 100) {
        CHECK_GE(100 * totals->fast_sequences / count, LEAST_PERCENT_OF_SEQUENCES_FAST);
        CHECK_GE(100 * totals->fast_sends / totals->sends, LEAST_PERCENT_OF_SENDS_FAST);
    }
}

void run_seeds(uint64_t first, uint64_t count)
{
    pid_t worker = start_worker(HANG_SECONDS, false);
    if (worker == 0) {
        for (uint64_t i = 0; i < count; i++) {
            struct sequence sequence = sequence_generate(first + i);
            world_run(&sequence);
        }
        exit(EXIT_SUCCESS);
    }
    const struct totals *totals = &world->totals;
    if (worker_failed(worker, false))
        report_failure(first + totals->sequences);
    report_success(totals, count);
}
