/* A conversation between two processes, one of which suffers a fault.
 *
 * In each round the victim sends a request and the survivor, once it has all of it, a reply. So the
 * victim never has unread and unsent bytes at once, and TCP loses nothing that a send accepted. */
#pragma once

#include <semaphore.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "support/support.h"

/* How the survivor waits. */
enum style { BLOCKING, POLLING, EPOLL_LEVEL, EPOLL_EDGE, RETRYING, STYLES };

struct account {
    atomic_ullong offered, accepted, received;
};

/* Shared by the two ends and the process that watches them. */
struct scene {
    uint64_t seed;
    enum style style;
    bool victim_connects;
    pid_t victim, survivor;
    int victim_fd;
    struct account of_victim, of_survivor;
    sem_t to_victim, to_survivor, to_watcher;
    /* The survivor waits in the socket from now on, in every round. */
    atomic_bool disturbed;
    /* The victim is past the part of its script that is under test. */
    atomic_bool passed;
    /* What the survivor saw. */
    bool was_reset;
    uint64_t fast_bytes;
};

/* One end's view. */
struct actor {
    struct scene *scene;
    struct account *account;
    struct end end;
    enum style style;
    int set;
    unsigned round;
};

typedef void script(struct actor *victim);

/* Starts both ends. The seed decides the sizes, the survivor's style and who connects. */
struct scene *scene_start(uint64_t seed, script *play);

/* For a victim that has been reaped. These two check what the survivor saw, free the scene, and
 * return the bytes that fast paths carried. */
uint64_t scene_judge_killed(struct scene *scene);
uint64_t scene_judge_complete(struct scene *scene);

void scene_disturb(struct scene *scene);

/* Waits until the survivor has every byte that the victim's sends have accepted. */
void scene_await_delivery(struct scene *scene);

/* The parts of a script. In a quiet round the messages are small and each reader stays out of the
 * socket until they are there, so an open fast path is sure to carry them. */
void send_request(struct actor *victim);
void await_reply(struct actor *victim);
void receive_reply(struct actor *victim);
void play_round(struct actor *victim);
/* These two end before a quiet round. */
void play_rounds(struct actor *victim, unsigned at_least);
void play_until_fast(struct actor *victim);
