/* Every value that a peer supplies, at its worst. Only that connection may fail. */
#include "rogue.h"

enum { BAD_HELLOS = 8 };

static void spoil_hello(struct rogue *rogue, int kind)
{
    struct hello *hello = &rogue->hello;
    switch (kind) {
    case 0: rogue->hello_length = 0; break;
    case 1: rogue->hello_length = 24; break;
    case 2: hello->version = 2; break;
    case 3: hello->credits = 0; break;
    case 4: hello->slots.length = 1; break;
    case 5: hello->slots.address = UINT64_MAX - 16; break;
    case 6: hello->first.length = 0; break;
    default: hello->first.address = UINT64_MAX - 16;
    }
}

TAGGED_CASE(bad_requests_are_rejected, "rogue")
{
    struct scene scene = scene_open();
    for (int kind = 0; kind < BAD_HELLOS; kind++) {
        struct rogue *rogue = rogue_towards(&scene.address);
        spoil_hello(rogue, kind);
        CHECK(!rogue_dial(rogue));
        rogue_close(rogue);
    }
    CHECK_EQ(poll(&(struct pollfd){scene.listener, POLLIN, 0}, 1, 0), 0);
    scene_connect(&scene, NULL);
    scene_disconnect(&scene);
}

TAGGED_CASE(bad_replies_leave_the_connect_to_tcp, "rogue")
{
    struct address address = test_address();
    struct rdma_cm_id *listener;
    CHECK_OK(rdma_create_id(NULL, &listener, NULL, RDMA_PS_TCP));
    /* With the RDMA port taken, the library listens on TCP alone. */
    int kernel_listener = test_socket(0);
    CHECK_OK(bind(kernel_listener, SOCKADDR(&address), address.length));
    CHECK_OK(getsockname(kernel_listener, SOCKADDR(&address), &address.length));
    CHECK_OK(rdma_bind_addr(listener, SOCKADDR(&address)));
    CHECK_OK(rdma_listen(listener, 1));
    CHECK_OK(listen(kernel_listener, 1));
    for (int kind = 0; kind < BAD_HELLOS; kind++) {
        int client = test_socket(SOCK_NONBLOCK);
        CHECK_ERRNO(connect(client, SOCKADDR(&address), address.length), EINPROGRESS);
        struct rogue *rogue = rogue_behind(listener);
        spoil_hello(rogue, kind);
        rogue_answer(rogue);
        CHECK_EQ(poll(&(struct pollfd){client, POLLOUT, 0}, 1, -1), 1);
        struct pair pair = pair_of(client, CHECK_OK(accept(kernel_listener, NULL, NULL)));
        end_send(&pair.client, 100);
        end_receive(&pair.server, 100);
        CHECK_EQ(path_info(client).tcp_sent, 100);
        pair_close(&pair);
        rogue_close(rogue);
    }
}

static void write_with(struct rogue *rogue, uint32_t word, uint64_t address, const void *bytes,
                       uint32_t length)
{
    struct buffer target = {address, rogue->peer.slots.key, length};
    CHECK(rogue_post(rogue, IBV_WR_RDMA_WRITE_WITH_IMM, word, target, bytes));
}

static void advertise(struct rogue *rogue, uint32_t number, struct buffer buffer)
{
    uint64_t slot = rogue->peer.slots.address + sizeof buffer * (number % rogue->peer.slots.length);
    write_with(rogue, UPDATE | ROGUE_CREDITS, slot, &buffer, sizeof buffer);
}

static void map(struct rogue *rogue, uint64_t offset, struct buffer buffer)
{
    struct {
        uint64_t offset;
        struct buffer buffer;
    } entry = {offset, buffer};
    uint64_t table = rogue->peer.slots.address + sizeof buffer * rogue->peer.slots.length;
    write_with(rogue, IOMAP, table, &entry, sizeof entry);
}

/* Returns false once every kind of bad value has been tried. */
static bool misbehave(struct scene *scene, size_t kind)
{
    struct rogue *rogue = scene->rogue;
    struct buffer ring = rogue->hello.first, overflowing = {UINT64_MAX, ring.key, 2};
    const uint32_t words[] = {
        0, rogue->peer.first.length, 0x1fffffff, 1u << 29 | 1, 3u << 29 | 1, 5u << 29 | 1,
        UPDATE | (ROGUE_CREDITS - 1), IOMAP | 1,
    };
    if (kind < COUNT(words))
        return rogue_say(rogue, words[kind]);
    switch (kind - COUNT(words)) {
    case 0: advertise(rogue, 1, overflowing); break;
    case 1: map(rogue, 0, overflowing); break;
    case 2: map(rogue, UINT64_MAX, ring); break;
    case 3: rogue_post(rogue, IBV_WR_SEND, 0, (struct buffer){0}, ""); break;
    case 4:
        for (uint32_t number = 1; number <= rogue->peer.slots.length; number++) {
            advertise(rogue, number, ring);
            poll(&(struct pollfd){scene->victim, POLLIN, 0}, 1, 0);
        }
        break;
    default: return false;
    }
    return true;
}

static void send_a_byte(struct scene *scene)
{
    write_with(scene->rogue, 1, scene->rogue->peer.first.address, "x", 1);
}

static void expect_a_byte(struct scene *scene)
{
    char bytes[8];
    CHECK_EQ(read(scene->victim, bytes, sizeof bytes), 1);
    CHECK_EQ(bytes[0], 'x');
}

static void expect_reset(struct scene *scene)
{
    CHECK_ERRNO(read(scene->victim, &(char){0}, 1), ECONNRESET);
    scene_disconnect(scene);
}

TAGGED_CASE(bad_messages_reset_the_connection_after_its_good_bytes, "rogue")
{
    struct scene scene = scene_open();
    size_t kind = 0;
    for (;; kind++) {
        scene_connect(&scene, NULL);
        send_a_byte(&scene);
        if (!misbehave(&scene, kind))
            break;
        expect_a_byte(&scene);
        expect_reset(&scene);
    }
    CHECK_EQ(kind, 13);
}

TAGGED_CASE(messages_beyond_the_credits_are_not_delivered, "rogue")
{
    struct scene scene = scene_open();
    scene_connect(&scene, NULL);
    for (int sent = 0; sent <= scene.rogue->peer.credits; sent++)
        CHECK(rogue_say(scene.rogue, 1));
    char bytes[4096];
    CHECK_EQ(read(scene.victim, bytes, sizeof bytes), scene.rogue->peer.credits);
    expect_reset(&scene);
}

static void give_a_wrong_key(struct rogue *rogue)
{
    rogue->hello.first.key ^= 1;
}

static void claim_a_huge_table(struct rogue *rogue)
{
    rogue->hello.slots.length = UINT32_MAX;
    rogue->hello.flags = 0x02;
    rogue->hello.iomap_size = UINT8_MAX;
}

TAGGED_CASE(a_wrong_key_resets_the_connection, "rogue")
{
    struct scene scene = scene_open();
    scene_connect(&scene, give_a_wrong_key);
    CHECK_EQ(write(scene.victim, "x", 1), 1);
    expect_reset(&scene);
}

TAGGED_CASE(what_is_merely_odd_is_tolerated, "rogue")
{
    struct scene scene = scene_open();
    scene_connect(&scene, claim_a_huge_table);
    const uint32_t words[] = {2u << 29 | 5, KEEPALIVE, 0xffffffff, UPDATE | 1 << 16 | ROGUE_CREDITS};
    for (size_t index = 0; index < COUNT(words); index++)
        CHECK(rogue_say(scene.rogue, words[index]));
    send_a_byte(&scene);
    CHECK(rogue_say(scene.rogue, SHUTDOWN));
    CHECK(rogue_say(scene.rogue, 7));
    expect_a_byte(&scene);
    CHECK_EQ(read(scene.victim, &(char){0}, 1), 0);
    scene_disconnect(&scene);
}

TAGGED_CASE(a_flood_of_control_messages_leaves_nothing_behind, "rogue")
{
    struct scene scene = scene_open();
    scene_connect(&scene, NULL);
    struct rusage before, after;
    for (int burst = 0; burst < 20; burst++) {
        CHECK_OK(getrusage(RUSAGE_SELF, burst == 1 ? &before : &after));
        for (int sent = 0; sent < scene.rogue->peer.credits; sent++)
            CHECK(rogue_say(scene.rogue, sent % 2 ? KEEPALIVE : UPDATE | ROGUE_CREDITS));
        ping_pong(&scene.bystander, 1);
        CHECK_ERRNO(recv(scene.victim, &(char){0}, 1, MSG_DONTWAIT), EAGAIN);
    }
    CHECK_LT(after.ru_maxrss - before.ru_maxrss, 256);
    send_a_byte(&scene);
    expect_a_byte(&scene);
    scene_disconnect(&scene);
}

TAGGED_CASE(a_flood_of_requests_fills_only_the_backlog, "rogue")
{
    enum { BACKLOG = 3, REQUESTS = 40 };
    struct pair bystander = pair_fast();
    struct address address = test_address();
    int listener = test_socket(0), admitted = 0;
    CHECK_OK(bind(listener, SOCKADDR(&address), address.length));
    CHECK_OK(listen(listener, BACKLOG));
    CHECK_OK(getsockname(listener, SOCKADDR(&address), &address.length));
    long before = pinned_kib();
    for (int request = 0; request < REQUESTS; request++) {
        struct rogue *rogue = rogue_towards(&address);
        admitted += rogue_dial(rogue);
        rogue_close(rogue);
        ping_pong(&bystander, 1);
    }
    CHECK_EQ(admitted, BACKLOG + 1);
    CHECK_LE(pinned_kib() - before, (BACKLOG + 1) * 272);
    for (int waiting = 0; waiting < admitted; waiting++)
        CHECK_OK(close(CHECK_OK(accept(listener, NULL, NULL))));
    int client = connect_to(&address);
    CHECK_PATH(client);
}
