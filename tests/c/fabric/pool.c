/* The pool reuses registered memory, but no data or access right of the earlier connection. */
#include "rogue.h"

enum { SECRET = 200 };

/* A close goes on in the background, and the peer's disconnect event is its last step. */
static void await_release(struct scene *scene)
{
    CHECK_OK(close(scene->victim));
    struct rdma_cm_event *event;
    CHECK_OK(rdma_get_cm_event(scene->rogue->id->channel, &event));
    CHECK_EQ(event->event, RDMA_CM_EVENT_DISCONNECTED);
    CHECK_OK(rdma_ack_cm_event(event));
    rogue_close(scene->rogue);
}

static bool write_secret(struct rogue *rogue, struct buffer ring)
{
    char secret[SECRET];
    memset(secret, 's', sizeof secret);
    ring.length = sizeof secret;
    return rogue_post(rogue, IBV_WR_RDMA_WRITE, 0, ring, secret);
}

/* A peer can announce bytes without writing them, and an echo server would send them back. */
static void expect_clean_ring(struct scene *scene)
{
    char bytes[SECRET], zeros[SECRET] = {0};
    CHECK(rogue_say(scene->rogue, sizeof bytes));
    CHECK_EQ(read(scene->victim, bytes, sizeof bytes), sizeof bytes);
    CHECK(!memcmp(bytes, zeros, sizeof bytes));
}

/* Leaves the scene connected on the very memory that an earlier peer wrote to. */
static struct buffer connect_on_used_memory(struct scene *scene)
{
    scene_connect(scene, NULL);
    for (;;) {
        struct buffer ring = scene->rogue->peer.first;
        long registrations = shim_registrations();
        CHECK(write_secret(scene->rogue, ring));
        await_release(scene);
        scene_connect(scene, NULL);
        /* Otherwise the machine was so slow that the pool freed the memory before its reuse. */
        if (shim_registrations() == registrations) {
            CHECK_EQ(scene->rogue->peer.first.address, ring.address);
            return ring;
        }
    }
}

TAGGED_CASE(used_memory_is_clean_and_out_of_an_earlier_peers_reach, "rogue")
{
    struct scene scene = scene_open(), earlier = scene;
    struct buffer ring = connect_on_used_memory(&scene);
    scene_connect(&earlier, NULL);
    CHECK(!write_secret(earlier.rogue, ring));
    expect_clean_ring(&scene);
    scene_disconnect(&scene);
}

static void await_pinned(long at_most)
{
    while (pinned_kib() > at_most)
        usleep(20000);
}

static struct pair pair_with_buffers(int size)
{
    struct address address;
    int listener = listener_open(&address), client = test_socket(0);
    set_option(listener, SOL_SOCKET, SO_RCVBUF, size / 2);
    set_option(client, SOL_SOCKET, SO_RCVBUF, size / 2);
    CHECK_OK(connect(client, SOCKADDR(&address), address.length));
    struct pair pair = pair_of(client, CHECK_OK(accept(listener, NULL, NULL)));
    CHECK_OK(close(listener));
    pair_warm_up(&pair);
    return pair;
}

TAGGED_CASE(connections_in_a_row_share_memory_which_is_freed_in_the_end, "pool")
{
    enum { PAIRS = 12, REGIONS_OF_A_PAIR = 4 };
    for (int count = 0; count < PAIRS; count++) {
        struct pair pair = pair_fast();
        pair_close(&pair);
    }
    CHECK_LE(shim_registrations(), REGIONS_OF_A_PAIR * PAIRS / 2);
    await_pinned(0);
}

TAGGED_CASE(idle_memory_gives_way_to_another_size, "pool")
{
    limit_as_nobody(RLIMIT_MEMLOCK, 2048 * KIB);
    struct pair small = pair_fast();
    pair_close(&small);
    /* The first end leaves room for one idle block, and the second for none. */
    pair_with_buffers(720 * KIB);
    await_pinned(2 * (720 + 128 + 8));
}

static bool connects_afresh(long unused)
{
    pair_fast();
    return !unused;
}

TAGGED_CASE(a_child_leaves_the_pool_to_its_parent, "pool")
{
    CHECK_OK(setenv("TEST_WITHOUT_SHIM", "1", 1));
    struct pair kept = pair_fast(), ended = pair_fast();
    pair_close(&ended);
    CHECK(in_child(connects_afresh, 0));
    pair_fast();
    ping_pong(&kept, 1);
}
