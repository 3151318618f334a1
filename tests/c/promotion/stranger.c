/* A third party dials the promotion listener of a connection whose real peer stays on TCP. */
#include <rdma/rdma_cma.h>

#include "promotion.h"

enum { MESSAGE = 32, OFFER = 1, AGREE = 2, ECHO = 4, RING = 4096, RECEIVES = 16 };

struct buffer {
    uint64_t address;
    uint32_t key, length;
};

struct request {
    uint8_t mark, flags;
    uint16_t credits;
    uint32_t reserved;
    struct buffer slots, first;
    uint8_t version, port[2];
};

static struct {
    struct rdma_cm_id *id;
    struct ibv_mr *region;
    struct buffer target;
    uint8_t slots[128], ring[RING], outgoing[MESSAGE];
} stranger;

static struct buffer describe(void *start, uint32_t length)
{
    return (struct buffer){htobe64((uintptr_t)start), htonl(stranger.region->rkey), htonl(length)};
}

static void open_queue_pair(struct address *listener)
{
    CHECK_OK(rdma_create_id(NULL, &stranger.id, NULL, RDMA_PS_TCP));
    CHECK_OK(rdma_resolve_addr(stranger.id, NULL, SOCKADDR(listener), 10000));
    CHECK_OK(rdma_resolve_route(stranger.id, 10000));
    struct ibv_qp_init_attr attributes = {.cap = {8, RECEIVES, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    CHECK_OK(rdma_create_qp(stranger.id, NULL, &attributes));
    int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
    CHECK(stranger.region = ibv_reg_mr(stranger.id->pd, &stranger, sizeof stranger, access));
    for (int i = 0; i < RECEIVES; i++)
        CHECK_EQ(ibv_post_recv(stranger.id->qp, &(struct ibv_recv_wr){0}, &(struct ibv_recv_wr *){0}), 0);
}

/* Returns whether the listener took the request. */
static bool dial(const struct pair *pair, uint8_t mark, int port_error)
{
    struct address own = {.length = sizeof own.storage}, peer = own;
    CHECK_OK(getsockname(pair->client.fd, SOCKADDR(&own), &own.length));
    CHECK_OK(getpeername(pair->client.fd, SOCKADDR(&peer), &peer.length));
    open_queue_pair(&own);
    uint16_t port = ntohs(((struct sockaddr_in *)&peer.storage)->sin_port) + port_error;
    struct request request = {
        .mark = mark, .credits = htons(RECEIVES), .version = 1, .port = {port >> 8, port & 0xff},
        .slots = describe(stranger.slots, 8), .first = describe(stranger.ring, RING),
    };
    struct rdma_conn_param parameters = {
        .private_data = &request, .private_data_len = sizeof request,
        .retry_count = 7, .rnr_retry_count = 7,
    };
    if (rdma_connect(stranger.id, &parameters) < 0)
        return false;
    const struct request *reply = stranger.id->event->param.conn.private_data;
    stranger.target = (struct buffer){be64toh(reply->first.address), ntohl(reply->first.key), 0};
    return true;
}

static void tell(const uint8_t message[MESSAGE])
{
    memcpy(stranger.outgoing, message, MESSAGE);
    struct ibv_sge piece = {(uintptr_t)stranger.outgoing, MESSAGE, stranger.region->lkey};
    struct ibv_send_wr write = {
        .sg_list = &piece, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE_WITH_IMM,
        .send_flags = IBV_SEND_SIGNALED, .imm_data = htonl(MESSAGE),
        .wr.rdma = {stranger.target.address, stranger.target.key},
    };
    CHECK_EQ(ibv_post_send(stranger.id->qp, &write, &(struct ibv_send_wr *){0}), 0);
    struct ibv_wc completion;
    while (CHECK_OK(ibv_poll_cq(stranger.id->send_cq, 1, &completion)) == 0)
        continue;
    stranger.target.address += MESSAGE;
}

static void keep_busy(struct pair *pair)
{
    for (int round = 0; round < 300; round++)
        round_trip(pair);
}

/* A connection whose client is listening on RDMA. The option keeps its server from dialling. */
static struct pair listening_pair(void)
{
    struct pair pair = pair_connect();
    CHECK_OK(setsockopt(pair.server.fd, SOL_SOCKET, SO_TIMESTAMP, &(int){1}, sizeof(int)));
    keep_busy(&pair);
    return pair;
}

static void expect_undisturbed(struct pair *pair)
{
    keep_busy(pair);
    CHECK_EQ(path_info(pair->client.fd).path, PATH_TCP);
    CHECK_EQ(path_fast_sent(pair->client.fd) + path_fast_received(pair->client.fd), 0);
    /* At most an answer to its one offer. */
    for (int i = MESSAGE; i < RING; i++)
        CHECK_EQ(stranger.ring[i], 0);
}

CASE(stranger_without_a_token_gets_nothing)
{
    struct pair pair = listening_pair();
    CHECK(!dial(&pair, 1, 0));
    CHECK(!dial(&pair, 0xd0, 1));
    CHECK(dial(&pair, 0xd0, 0));
    expect_undisturbed(&pair);
}

/* A token or key of an earlier link is as good as a guess: each link draws its own. */
CASE(stranger_with_a_wrong_token_gets_nothing)
{
    struct pair pair = listening_pair();
    CHECK(dial(&pair, 0xd0, 0));
    uint8_t offer[MESSAGE] = {OFFER};
    uint64_t offset = htobe64(pair.server.out.offset + 1000 * PING);
    memcpy(offer + 1, &offset, sizeof offset);
    tell(offer);
    while (*(volatile uint8_t *)stranger.ring == 0)
        round_trip(&pair);
    CHECK_EQ(stranger.ring[0], AGREE);
    uint8_t echo[MESSAGE] = {ECHO};
    memcpy(echo + 1, stranger.ring + 1, 15);
    tell(echo);
    for (int turn = 0; turn < 4; turn++)
        expect_undisturbed(&pair);
}
