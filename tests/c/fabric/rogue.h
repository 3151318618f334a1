/* A peer on bare verbs that speaks the rsocket protocol as badly as a case wants. */
#pragma once

#include <rdma/rdma_cma.h>

#include "fabric.h"

enum { ROGUE_RING = 4096, ROGUE_CREDITS = 64 };

#define UPDATE 0x80000000u
#define IOMAP 0xc0000000u
#define DISCONNECT 0xe0000000u
#define KEEPALIVE 0xe0000001u
#define SHUTDOWN 0xe0000002u

struct buffer {
    uint64_t address;
    uint32_t key, length;
};

/* In the host's byte order, which the functions below convert. */
struct hello {
    uint8_t version, flags;
    uint16_t credits;
    uint8_t reserved[3], iomap_size;
    struct buffer slots, first;
};

struct rogue {
    struct rdma_cm_id *id;
    struct ibv_mr *region;
    /* Starts out valid. A case then overwrites the field that it tests. */
    struct hello hello;
    uint8_t hello_length;
    struct hello peer;
    uint8_t slots[128], ring[ROGUE_RING], outgoing[256];
};

/* Ready to dial `address`, or to answer the next request at `listener`. */
struct rogue *rogue_towards(struct address *address);
struct rogue *rogue_behind(struct rdma_cm_id *listener);

/* Each returns whether the connection was established. */
bool rogue_dial(struct rogue *rogue);
bool rogue_answer(struct rogue *rogue);

void rogue_close(struct rogue *rogue);

/* Each posts one request, and returns whether the peer's device took it. */
bool rogue_post(struct rogue *rogue, enum ibv_wr_opcode opcode, uint32_t word, struct buffer target,
                const void *bytes);
bool rogue_say(struct rogue *rogue, uint32_t word);

/* A listener, a connection from a misbehaving peer, and a normal one that must be unaffected. */
struct scene {
    struct address address;
    int listener, victim;
    struct rogue *rogue;
    struct pair bystander;
};

struct scene scene_open(void);
/* Sets the rogue and its victim. `spoil` may be NULL. */
void scene_connect(struct scene *scene, void (*spoil)(struct rogue *));
void scene_disconnect(struct scene *scene);
