/* A connection whose far end belongs to another process, and has never been shared by a fork. */
#pragma once

#include "fixture.h"

struct remote {
    pid_t process;
    struct end end; /* the near end */
};

/* Brings the connection onto the fast path and leaves UNREAD bytes there in each direction. The
 * other process then runs `body` on its end and exits with 0. */
struct remote remote_start(void (*body)(struct end *));

/* The same on a connection that has carried nothing. */
struct remote remote_start_cold(void (*body)(struct end *));

/* Expects a clean end of the stream, and of the other process. */
void remote_finish(struct remote *remote);
