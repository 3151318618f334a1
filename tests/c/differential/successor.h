/* A successor is a program or process that carries on with one end of a connection. It speaks
 * first, then reads what was unread and one more message, then answers. */
#pragma once

#include "remote.h"

struct command {
    char *argv[11];
    char line[1024]; /* the same, for a shell */
    char numbers[7][24];
};

/* The command for a successor that reads `input`, writes `output` and finds `unread` bytes waiting.
 * Moves the end's positions past its part. Valid until the next call. */
struct command *successor_command(struct end *end, int input, int output, size_t unread);

/* Plays the successor's part in this process. */
void successor_play(struct end *end, size_t unread);

/* Plays the part of the successor's peer, which still has UNREAD bytes to read. */
void successor_meet(struct end *peer);

/* Runs `hand_over` in the only holder of an end, and expects a successor and then a clean end. */
void check_succession(void (*hand_over)(struct end *));

/* The same, where `hand_over` goes on to successor_resume once the successor has gone. */
void check_succession_and_return(void (*hand_over)(struct end *));
void successor_resume(struct end *end);

/* Programs started from now on run without the library. */
void stop_preloading(void);
