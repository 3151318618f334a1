#include "rogue.h"

enum { RESOLVE_LIMIT_MS = 20000, SOL_RDMA = 0x10000, RDMA_IOMAPSIZE = 3 };

static struct buffer swapped(struct buffer buffer)
{
    return (struct buffer){htobe64(buffer.address), htonl(buffer.key), htonl(buffer.length)};
}

/* Converts between the host's byte order and the wire's. */
static struct hello converted(struct hello hello)
{
    hello.credits = htons(hello.credits);
    hello.slots = swapped(hello.slots);
    hello.first = swapped(hello.first);
    return hello;
}

static struct rogue *equip(struct rdma_cm_id *id)
{
    struct rogue *rogue = calloc(1, sizeof *rogue);
    CHECK(rogue);
    rogue->id = id;
    struct ibv_qp_init_attr attributes = {.cap = {4, ROGUE_CREDITS, 1, 1, 0},
                                          .qp_type = IBV_QPT_RC};
    CHECK_OK(rdma_create_qp(id, NULL, &attributes));
    int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
    CHECK(rogue->region = ibv_reg_mr(id->pd, rogue, sizeof *rogue, access));
    for (int i = 0; i < ROGUE_CREDITS; i++)
        CHECK_EQ(ibv_post_recv(id->qp, &(struct ibv_recv_wr){0}, &(struct ibv_recv_wr *){0}), 0);
    uint32_t key = rogue->region->rkey;
    rogue->hello = (struct hello){.version = 1,
                                  .credits = ROGUE_CREDITS,
                                  .slots = {(uintptr_t)rogue->slots, key, 8},
                                  .first = {(uintptr_t)rogue->ring, key, ROGUE_RING}};
    rogue->hello_length = sizeof rogue->hello;
    return rogue;
}

struct rogue *rogue_towards(struct address *address)
{
    struct rdma_cm_id *id;
    CHECK_OK(rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP));
    CHECK_OK(rdma_resolve_addr(id, NULL, SOCKADDR(address), RESOLVE_LIMIT_MS));
    CHECK_OK(rdma_resolve_route(id, RESOLVE_LIMIT_MS));
    return equip(id);
}

struct rogue *rogue_behind(struct rdma_cm_id *listener)
{
    struct rdma_cm_id *id;
    CHECK_OK(rdma_get_request(listener, &id));
    return equip(id);
}

static bool shake_hands(struct rogue *rogue,
                        int (*call)(struct rdma_cm_id *, struct rdma_conn_param *))
{
    struct hello hello = converted(rogue->hello);
    struct rdma_conn_param parameters = {.private_data = &hello,
                                         .private_data_len = rogue->hello_length,
                                         .retry_count = 7,
                                         .rnr_retry_count = 7};
    return call(rogue->id, &parameters) == 0;
}

bool rogue_dial(struct rogue *rogue)
{
    if (!shake_hands(rogue, rdma_connect))
        return false;
    rogue->peer = converted(*(const struct hello *)rogue->id->event->param.conn.private_data);
    return true;
}

bool rogue_answer(struct rogue *rogue)
{
    return shake_hands(rogue, rdma_accept);
}

void rogue_close(struct rogue *rogue)
{
    rdma_destroy_qp(rogue->id);
    CHECK_EQ(ibv_dereg_mr(rogue->region), 0);
    CHECK_OK(rdma_destroy_id(rogue->id));
    free(rogue);
}

bool rogue_post(struct rogue *rogue, enum ibv_wr_opcode opcode, uint32_t word, struct buffer target,
                const void *bytes)
{
    CHECK_LE(target.length, sizeof rogue->outgoing);
    memcpy(rogue->outgoing, bytes, target.length);
    struct ibv_sge piece = {(uintptr_t)rogue->outgoing, target.length, rogue->region->lkey};
    struct ibv_send_wr request = {.sg_list = &piece,
                                  .num_sge = target.length > 0,
                                  .opcode = opcode,
                                  .send_flags = IBV_SEND_SIGNALED,
                                  .imm_data = htonl(word),
                                  .wr.rdma = {target.address, target.key}};
    CHECK_EQ(ibv_post_send(rogue->id->qp, &request, &(struct ibv_send_wr *){0}), 0);
    struct ibv_wc completion;
    while (CHECK_OK(ibv_poll_cq(rogue->id->send_cq, 1, &completion)) == 0)
        sched_yield();
    return completion.status == IBV_WC_SUCCESS;
}

bool rogue_say(struct rogue *rogue, uint32_t word)
{
    return rogue_post(rogue, IBV_WR_RDMA_WRITE_WITH_IMM, word, (struct buffer){0}, "");
}

struct scene scene_open(void)
{
    struct scene scene = {.bystander = pair_fast()};
    scene.listener = listener_open(&scene.address);
    set_option(scene.listener, SOL_RDMA, RDMA_IOMAPSIZE, 1);
    return scene;
}

void scene_connect(struct scene *scene, void (*spoil)(struct rogue *))
{
    scene->rogue = rogue_towards(&scene->address);
    if (spoil)
        spoil(scene->rogue);
    CHECK(rogue_dial(scene->rogue));
    scene->victim = CHECK_OK(accept(scene->listener, NULL, NULL));
}

void scene_disconnect(struct scene *scene)
{
    CHECK_OK(close(scene->victim));
    rogue_close(scene->rogue);
    ping_pong(&scene->bystander, 1);
    CHECK_PATH(scene->bystander.client.fd);
}
