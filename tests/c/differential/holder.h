/* Another process, which does as it is told with one end of a connection. */
#pragma once

#include "fixture.h"

enum { RETURN_LIMIT_MS = 10000 };

struct holder {
    pid_t process;
    int channel;
};

enum verb {
    SEND, SEND_URGENT, RECEIVE, RECEIVE_AT_ONCE, POLL, CLOSE, TAKE, PASS_BACK, DAEMONIZE, EXEC, EXIT
};

/* The holder sends each order back, with what has become of it. */
struct order {
    enum verb verb;
    size_t length;
    struct end end;
    struct path_info info;
    pid_t process;
};

enum start { BY_FORK, BY_SPAWN, BY_VFORK_AND_EXEC };

struct holder holder_start(enum start start);
void holder_finish(struct holder *holder);
void holder_kill(struct holder *holder);

/* Moves the end's positions on, and after TAKE its number. */
struct order tell(struct holder *holder, enum verb verb, struct end *end, size_t length);

/* Plays ping-pong between the holder's end and `near`, and returns the holder's last report. */
struct path_info converse(struct holder *holder, struct end *far, struct end *near, int rounds);
void converse_until_fast(struct holder *holder, struct end *far, struct end *near);

/* Only the kernel can put these writes in order for a reader that bypasses libc. */
void take_turns_at_writing(struct holder *holder, struct pair *pair);

/* Only the server's end goes to other programs. */
struct pair lending(struct pair pair);

void exchange_descriptor(int channel, int *fd, bool is_sending);
