/* A server on another host that does what each byte from its client says. */
#pragma once

#include "promotion.h"

enum { REPLY = 200, UPLOAD = 1 << 20, REPLY_KEY = 7, UPLOAD_KEY = 8 };

enum request {
    ECHO_BYTE = 'e',
    SEND_REPLY = 'r',
    SEND_LAST_REPLY = 'l',
    /* It reads an upload to its end, and a later connection asks whether that was whole. */
    TAKE_UPLOAD = 'u',
    AWAIT_UPLOAD = 'w',
    STOP_READING = 's',
    BE_KILLED = 'k',
    BE_TERMINATED_WHEN_IDLE = 't',
};

void ask(const struct end *end, enum request request);

/* Connects to TEST_PEER and TEST_PEER_PORT. A size other than zero is for both buffers. */
struct end connect_to_peer(int buffer_size);

/* Returns once the fast path has carried bytes in both directions. */
void warm_up(struct end *end);

/* A connection with a REPLY waiting on the fast path, of which the kernel knows nothing. */
struct end end_with_unread_reply(void);
