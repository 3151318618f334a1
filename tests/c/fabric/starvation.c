/* Whatever the set-up lacks, the connection carries its bytes over TCP and says why. The cases
 * serve both direct rsockets and promotion. */
#include "fabric.h"

static bool stays_on_tcp(struct pair *pair)
{
    ping_pong(pair, 300);
    for (int side = 0; side < 2; side++) {
        struct path_info info = path_info(side ? pair->server.fd : pair->client.fd);
        if (info.path != PATH_TCP)
            return false;
        CHECK_EQ(info.rdma_sent + info.rdma_received, 0);
        CHECK_NE(info.reason[0], '\0');
        printf(" %s", info.reason);
    }
    puts("");
    pair_close(pair);
    return true;
}

static bool is_on_rdma(const struct pair *pair)
{
    return path_info(pair->client.fd).rdma_sent && path_info(pair->server.fd).rdma_sent;
}

/* Returns false if the set-up makes fewer calls than that, so that none failed. */
static bool fail_from(long call)
{
    shim_fail_from(call);
    struct pair pair = pair_connect();
    do
        ping_pong(&pair, 1);
    while (!shim_failed() && !is_on_rdma(&pair));
    if (!shim_failed())
        return false;
    printf("call %ld, %s:", call, shim_failed());
    if (!stays_on_tcp(&pair))
        puts(" not needed");
    return true;
}

TAGGED_CASE(each_call_of_the_set_up_fails_in_turn, "starvation")
{
    long call = 0;
    while (in_child(fail_from, call))
        call++;
    CHECK_GE(call, 20);
}

static void starve(int resource, rlim_t value)
{
    limit_as_nobody(resource, value);
    struct pair pair = pair_connect();
    CHECK(stays_on_tcp(&pair));
}

TAGGED_CASE(no_memory_may_be_locked, "starvation")
{
    starve(RLIMIT_MEMLOCK, 0);
}

TAGGED_CASE(only_64_kib_may_be_locked, "starvation")
{
    starve(RLIMIT_MEMLOCK, 64 * KIB);
}

TAGGED_CASE(no_thread_may_start, "starvation")
{
    starve(RLIMIT_NPROC, 0);
}

/* The control for the three above. */
TAGGED_CASE(an_unprivileged_user_gets_rdma, "starvation")
{
    limit_as_nobody(RLIMIT_MEMLOCK, 8 * KIB * KIB);
    pair_fast();
}

/* The library keeps its descriptors in the top quarter of the numbers below the limit. */
static bool with_descriptors(long limit)
{
    CHECK_OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit, limit}));
    struct pair pair = pair_connect();
    ping_pong(&pair, 300);
    CHECK_OK(dup(STDIN_FILENO));
    return is_on_rdma(&pair);
}

TAGGED_CASE(descriptors_run_out_at_each_step, "starvation")
{
    CHECK(!in_child(with_descriptors, 12));
    for (long limit = 16; limit < 64; limit += 4)
        in_child(with_descriptors, limit);
}
