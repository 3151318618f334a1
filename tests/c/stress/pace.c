/* Time, jitter, CPUs and the counters that keep the threads in step. None of it touches a socket.
 */
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "stress.h"

uint64_t counter_spin_ns;

uint64_t clock_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

/* Mostly short, to keep rounds cheap. The middle bands straddle the end of a waiter's spin, and
 * the last one the millisecond after which a writer stops trusting an idle reader. */
static uint64_t longest_pause_ns(unsigned per_mille)
{
    if (per_mille < 300)
        return 0;
    if (per_mille < 600)
        return 2000;
    if (per_mille < 950)
        return 12000;
    if (per_mille < 999)
        return 100000;
    return 2000000;
}

void jitter(const struct run *run, struct random *random)
{
    uint64_t longest = longest_pause_ns(random_below(random, 1000)) * run->jitter_scale;
    if (longest == 0)
        return;
    uint64_t end = clock_ns() + random_below(random, longest);
    while (clock_ns() < end) {
    }
}

/* Ranks count the CPUs that the thread may use, and wrap around. */
void pin_to_cpu(int rank)
{
    cpu_set_t set;
    CHECK_OK(sched_getaffinity(0, sizeof set, &set));
    int cpu = 0;
    for (rank %= CPU_COUNT(&set); !CPU_ISSET(cpu, &set) || rank-- > 0;)
        cpu++;
    CPU_ZERO(&set);
    CPU_SET(cpu, &set);
    CHECK_OK(sched_setaffinity(0, sizeof set, &set));
}

void counter_raise(struct counter *counter)
{
    counter->value++;
    if (counter->sleepers > 0)
        syscall(SYS_futex, &counter->value, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

static void sleep_below(struct counter *counter, uint32_t value, const struct timespec *limit)
{
    counter->sleepers++;
    uint32_t seen = counter->value;
    if (seen < value)
        syscall(SYS_futex, &counter->value, FUTEX_WAIT, seen, limit, NULL, 0);
    counter->sleepers--;
}

void counter_await(struct counter *counter, uint32_t value)
{
    if (counter->value >= value)
        return;
    uint64_t spin_end = clock_ns() + counter_spin_ns;
    while (counter->value < value) {
        if (clock_ns() >= spin_end)
            sleep_below(counter, value, NULL);
    }
}

bool counter_reaches(struct counter *counter, uint32_t value, unsigned seconds)
{
    sleep_below(counter, value, &(struct timespec){.tv_sec = seconds});
    return counter->value >= value;
}
