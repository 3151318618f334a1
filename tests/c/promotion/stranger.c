/* A third party plays one end of the link, for a connection whose real end stays on TCP. */
#include <pthread.h>
#include <rdma/rdma_cma.h>

#include "promotion.h"

enum { MESSAGE = 32, KEY = 16, RING = 4096, RECEIVES = 64 };
enum { SHARE = 33, CONFIRMATION = 32, ANSWER = SHARE + CONFIRMATION };
enum { VERSION = 3, MARK = 0xd0, GREETING = 1 };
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
    uint8_t slots[128], ring[RING], outgoing[ANSWER + MESSAGE];
    uint32_t sent;
} stranger;

static struct buffer describe(void *start, uint32_t length)
{
    return (struct buffer){htobe64((uintptr_t)start), htonl(stranger.region->rkey), htonl(length)};
}

static void open_queue_pair(void)
{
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

static struct address client_address(const struct pair *pair)
{
    struct address own = {.length = sizeof own.storage};
    CHECK_OK(getsockname(pair->client.fd, SOCKADDR(&own), &own.length));
    return own;
}

static struct request private_data(const struct pair *pair, struct flaw flaw)
{
    struct address peer = {.length = sizeof peer.storage};
    CHECK_OK(getpeername(pair->client.fd, SOCKADDR(&peer), &peer.length));
    uint16_t port = ntohs(((struct sockaddr_in *)&peer.storage)->sin_port) + flaw.port;
    return (struct request){
        .mark = MARK + flaw.mark, .version = VERSION + flaw.version,
        .credits = htons(RECEIVES), .port = {port >> 8, port & 0xff},
        .slots = describe(stranger.slots, 8), .first = describe(stranger.ring, RING),
    };
}

static struct request prepare_request(const struct pair *pair, struct flaw flaw)
{
    struct address listener = client_address(pair);
    CHECK_OK(rdma_create_id(NULL, &stranger.id, NULL, RDMA_PS_TCP));
    CHECK_OK(rdma_resolve_addr(stranger.id, NULL, SOCKADDR(&listener), 10000));
    CHECK_OK(rdma_resolve_route(stranger.id, 10000));
    open_queue_pair();
    return private_data(pair, flaw);
}

/* Reads where the other end wants our bytes. */
static void note_target(void)
{
    const struct request *theirs = stranger.id->event->param.conn.private_data;
    stranger.target = (struct buffer){be64toh(theirs->first.address), ntohl(theirs->first.key), 0};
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
    if (taken)
        note_target();
    return taken;
}

/* The other end may have hung up on a wrong guess, and then acknowledges nothing more. So only a note completes. */
static void post(uint32_t word, uint32_t length)
{
    struct ibv_sge piece = {(uintptr_t)stranger.outgoing + stranger.sent, length, stranger.region->lkey};
    struct ibv_send_wr write = {
        .sg_list = &piece, .num_sge = length != 0, .opcode = IBV_WR_RDMA_WRITE_WITH_IMM,
        .send_flags = length == 0 ? IBV_SEND_SIGNALED : 0, .imm_data = htonl(word),
        .wr.rdma = {stranger.target.address + stranger.sent, stranger.target.key},
    };
    CHECK_EQ(ibv_post_send(stranger.id->qp, &write, &(struct ibv_send_wr *){0}), 0);
    stranger.sent += length;
}

/* A well-formed share of the challenge, which is the curve's base point, and as much filling as `length` asks for. */
static void guess(char side, uint32_t length)
{
    uint8_t *message = memset(stranger.outgoing + stranger.sent, 0x66, length);
    message[0] = side;
    message[1] = 0x58;
    post(length, length);
}

static void greet(void)
{
    uint8_t *message = memset(stranger.outgoing + stranger.sent, 0x5a, 1 + KEY);
    message[0] = GREETING;
    post(MESSAGE, MESSAGE);
}

/* Returns when the note has arrived. */
static void send_note(uint32_t kind, uint32_t value)
{
    post(NOTE | value << KIND_BITS | kind, 0);
    while (CHECK_OK(ibv_poll_cq(stranger.id->send_cq, 1, &(struct ibv_wc){0})) == 0)
        continue;
}

static bool is_note(uint32_t word, uint32_t kind)
{
    return word >> 29 == NOTE >> 29 && word % (1 << KIND_BITS) == kind;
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
    /* At most the challenge's answer. */
    for (int i = ANSWER; i < RING; i++)
        CHECK_EQ(stranger.ring[i], 0);
}

CASE(silent_stranger_gets_nothing)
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

static void await_first_byte(struct pair *pair, char byte)
{
    while (*(volatile uint8_t *)stranger.ring != byte)
        round_trip(pair);
}

static void await_distrust(struct pair *pair, const struct end *end)
{
    while (strcmp(path_info(end->fd).reason, "untrusted-peer") != 0)
        round_trip(pair);
}

CASE(dialler_that_guesses_wrong_gets_nothing)
{
    struct pair pair = listening_pair();
    CHECK(dial(&pair, FLAWLESS));
    guess('A', SHARE);
    await_first_byte(&pair, 'B');
    guess(0, CONFIRMATION);
    greet();
    await_distrust(&pair, &pair.client);
    expect_undisturbed(&pair);
}

CASE(offer_of_a_dialler_that_skips_the_challenge_is_not_accepted)
{
    struct pair pair = listening_pair();
    CHECK(dial(&pair, FLAWLESS));
    guess('A', SHARE);
    await_first_byte(&pair, 'B');
    send_note(OFFER, pair.server.out.offset);
    CHECK_ERRNO(recv(pair.client.fd, &(char){0}, 1, MSG_DONTWAIT), EAGAIN);
    expect_undisturbed(&pair);
    for (struct ibv_wc completion; CHECK_OK(ibv_poll_cq(stranger.id->recv_cq, 1, &completion)) == 1;)
        CHECK(completion.status != IBV_WC_SUCCESS || !is_note(ntohl(completion.imm_data), ACCEPT));
}

static void *take_request(void *pair)
{
    struct rdma_cm_id *listener;
    struct address address = client_address(pair);
    CHECK_OK(rdma_create_id(NULL, &listener, NULL, RDMA_PS_TCP));
    CHECK_OK(rdma_bind_addr(listener, SOCKADDR(&address)));
    CHECK_OK(rdma_listen(listener, 1));
    CHECK_OK(rdma_get_request(listener, &stranger.id));
    note_target();
    open_queue_pair();
    struct request reply = private_data(pair, FLAWLESS);
    CHECK_OK(rdma_accept(stranger.id, &(struct rdma_conn_param){
        .private_data = &reply, .private_data_len = sizeof reply, .rnr_retry_count = 7,
    }));
    return NULL;
}

CASE(holder_of_the_rdma_port_has_no_header_written)
{
    struct pair pair = pair_connect();
    CHECK_OK(setsockopt(pair.client.fd, SOL_SOCKET, SO_TIMESTAMP, &(int){1}, sizeof(int)));
    pthread_t thread;
    CHECK_EQ(pthread_create(&thread, NULL, take_request, &pair), 0);
    while (pthread_tryjoin_np(thread, NULL) == EBUSY)
        round_trip(&pair);
    await_first_byte(&pair, 'A');
    guess('B', ANSWER);
    greet();
    /* It accepts every offer, which would bring the proof into the stream that `round_trip` verifies. */
    for (uint32_t offers = 0; strcmp(path_info(pair.server.fd).reason, "untrusted-peer") != 0;) {
        struct ibv_wc completion;
        round_trip(&pair);
        if (ibv_poll_cq(stranger.id->recv_cq, 1, &completion) == 1 && completion.status == IBV_WC_SUCCESS &&
            is_note(ntohl(completion.imm_data), OFFER))
            send_note(ACCEPT, ++offers);
    }
    keep_busy(&pair);

    /* The host gets no second guess, not even at another connection. */
    struct pair next = pair_connect();
    await_distrust(&next, &next.server);
    CHECK_EQ(path_fast_sent(next.server.fd), 0);
}
