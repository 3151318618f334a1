/* A third party dials the promotion listener of a connection whose real peer stays on TCP. */
#include <pthread.h>
#include <rdma/rdma_cma.h>

#include "promotion.h"

enum { MESSAGE = 32, KEY = 16, TOKEN = 15, RING = 4096, RECEIVES = 64 };
enum { VERSION = 2, MARK = 0xd0, PROOF = 1 };
enum { GREETING = 1, ECHO = 2 };
enum { NOTE = 2u << 29, KIND_BITS = 4, OFFER = 1, ACCEPT = 2 };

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

/* Added to the right values. */
struct flaw {
    int mark, version, port;
};

static const struct flaw FLAWLESS;

static struct request prepare_request(const struct pair *pair, struct flaw flaw)
{
    struct address own = {.length = sizeof own.storage}, peer = own;
    CHECK_OK(getsockname(pair->client.fd, SOCKADDR(&own), &own.length));
    CHECK_OK(getpeername(pair->client.fd, SOCKADDR(&peer), &peer.length));
    open_queue_pair(&own);
    uint16_t port = ntohs(((struct sockaddr_in *)&peer.storage)->sin_port) + flaw.port;
    return (struct request){
        .mark = MARK + flaw.mark, .version = VERSION + flaw.version,
        .credits = htons(RECEIVES), .port = {port >> 8, port & 0xff},
        .slots = describe(stranger.slots, 8), .first = describe(stranger.ring, RING),
    };
}

/* Returns the request if the listener took it. */
static void *send_request(void *request)
{
    struct rdma_conn_param parameters = {
        .private_data = request, .private_data_len = sizeof(struct request),
        .retry_count = 7, .rnr_retry_count = 7,
    };
    return rdma_connect(stranger.id, &parameters) == 0 ? request : NULL;
}

/* Returns whether the listener took the request, which it does only while its connection is busy. */
static bool dial(struct pair *pair, struct flaw flaw)
{
    struct request request = prepare_request(pair, flaw);
    pthread_t thread;
    void *taken;
    CHECK_EQ(pthread_create(&thread, NULL, send_request, &request), 0);
    while (pthread_tryjoin_np(thread, &taken) == EBUSY)
        round_trip(pair);
    if (!taken)
        return false;
    const struct request *reply = stranger.id->event->param.conn.private_data;
    stranger.target = (struct buffer){be64toh(reply->first.address), ntohl(reply->first.key), 0};
    return true;
}

static void post(uint32_t word, uint32_t length)
{
    struct ibv_sge piece = {(uintptr_t)stranger.outgoing, length, stranger.region->lkey};
    struct ibv_send_wr write = {
        .sg_list = &piece, .num_sge = length != 0, .opcode = IBV_WR_RDMA_WRITE_WITH_IMM,
        .send_flags = IBV_SEND_SIGNALED, .imm_data = htonl(word),
        .wr.rdma = {stranger.target.address, stranger.target.key},
    };
    CHECK_EQ(ibv_post_send(stranger.id->qp, &write, &(struct ibv_send_wr *){0}), 0);
    struct ibv_wc completion;
    while (CHECK_OK(ibv_poll_cq(stranger.id->send_cq, 1, &completion)) == 0)
        continue;
    stranger.target.address += length;
}

static void tell(const uint8_t message[MESSAGE])
{
    memcpy(stranger.outgoing, message, MESSAGE);
    post(MESSAGE, MESSAGE);
}

static void send_note(uint32_t kind, uint32_t value)
{
    post(NOTE | value << KIND_BITS | kind, 0);
}

/* Lets the client make calls that move no bytes. */
static void nudge(struct pair *pair)
{
    CHECK_ERRNO(recv(pair->client.fd, &(char){0}, 1, MSG_DONTWAIT), EAGAIN);
}

static void await_note(struct pair *pair, uint32_t kind)
{
    for (uint32_t word = 0; word >> 29 != NOTE >> 29 || word % (1 << KIND_BITS) != kind;) {
        struct ibv_wc completion;
        nudge(pair);
        if (CHECK_OK(ibv_poll_cq(stranger.id->recv_cq, 1, &completion)) == 1)
            word = ntohl(completion.imm_data);
    }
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
    /* At most a greeting. */
    for (int i = MESSAGE; i < RING; i++)
        CHECK_EQ(stranger.ring[i], 0);
}

/* Greets the listener, and offers it a proof at `offset`. Returns the listener's key. */
static const uint8_t *offer_proof(struct pair *pair, uint64_t offset)
{
    uint8_t greeting[MESSAGE] = {GREETING};
    memset(greeting + 1, 0x5a, KEY);
    tell(greeting);
    send_note(OFFER, offset);
    await_note(pair, ACCEPT);
    CHECK_EQ(stranger.ring[0], GREETING);
    return stranger.ring + 1;
}

CASE(stranger_without_a_token_gets_nothing)
{
    struct pair pair = listening_pair();
    CHECK(!dial(&pair, (struct flaw){.mark = 1 - MARK}));
    CHECK(!dial(&pair, (struct flaw){.version = -1}));
    CHECK(!dial(&pair, (struct flaw){.port = 1}));
    CHECK(dial(&pair, FLAWLESS));
    expect_undisturbed(&pair);
}

CASE(request_is_refused_once_the_connection_has_gone_idle)
{
    struct pair pair = listening_pair();
    struct request request = prepare_request(&pair, FLAWLESS);
    long pinned = pinned_kib();
    CHECK(!send_request(&request));
    CHECK_EQ(stranger.id->event->event, RDMA_CM_EVENT_REJECTED);
    CHECK_EQ(pinned_kib(), pinned);
    do
        keep_busy(&pair);
    while (!dial(&pair, FLAWLESS));
    expect_undisturbed(&pair);
}

CASE(stranger_with_a_wrong_token_gets_nothing)
{
    struct pair pair = listening_pair();
    CHECK(dial(&pair, FLAWLESS));
    offer_proof(&pair, pair.server.out.offset);
    uint8_t echo[MESSAGE] = {ECHO};
    memcpy(echo + 1, stranger.ring + 1, 15);
    tell(echo);
    for (int turn = 0; turn < 4; turn++)
        expect_undisturbed(&pair);
}

/* The whole handshake as docs/promotion.md has it, by somebody who does hold the server's socket.
 * Leaves its last message in `echo`. */
static void shake_hands(struct pair *pair, uint8_t echo[MESSAGE])
{
    uint8_t header[MESSAGE] = {[KEY] = PROOF}, answer[MESSAGE];
    CHECK(dial(pair, FLAWLESS));
    memcpy(header, offer_proof(pair, pair->server.out.offset), KEY);
    memcpy(header + MESSAGE - 2, &(uint16_t){rdma_get_src_port(stranger.id)}, 2);
    CHECK_EQ(write(pair->server.fd, header, MESSAGE), MESSAGE);

    await_note(pair, OFFER);
    send_note(ACCEPT, 1);
    while (recv(pair->server.fd, answer, MESSAGE, MSG_DONTWAIT) != MESSAGE)
        nudge(pair);
    CHECK(answer[0] == 0x5a && answer[KEY - 1] == 0x5a && answer[KEY] == PROOF);
    echo[0] = ECHO;
    memcpy(echo + 1, answer + KEY + 1, TOKEN);
    tell(echo);
    while (path_info(pair->client.fd).path != PATH_RDMA)
        nudge(pair);
    CHECK_OK(rdma_disconnect(stranger.id));
}

CASE(stranger_with_a_replayed_token_gets_nothing)
{
    struct pair pair = listening_pair();
    uint8_t echo[MESSAGE] = {0};
    shake_hands(&pair, echo);
    memset(&stranger, 0, sizeof stranger);
    do
        keep_busy(&pair);
    while (!dial(&pair, FLAWLESS));
    offer_proof(&pair, MESSAGE + pair.server.out.offset);
    tell(echo);
    expect_undisturbed(&pair);
}
