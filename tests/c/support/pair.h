/* Connections on TEST_ADDRESS (IPv4 or IPv6; default 127.0.0.1) whose bytes are all verified. */
#pragma once

#include <stddef.h>
#include <sys/socket.h>

#include "stream.h"

struct address {
    struct sockaddr_storage storage;
    socklen_t length;
};

#define SOCKADDR(address) ((struct sockaddr *)&(address)->storage)

struct end {
    int fd;
    struct stream out, in;
};

struct pair {
    struct end client, server;
};

/* TEST_ADDRESS with port 0. */
struct address test_address(void);

/* An unconnected TCP socket of its family. `flags` may hold SOCK_NONBLOCK and SOCK_CLOEXEC. */
int test_socket(int flags);

/* Listens on a free port and says which. TEST_SERVER_NETWORK may name the file of another network namespace for it. */
int listener_open(struct address *address);
int connect_to(const struct address *address);

/* Gives two connected descriptors fresh streams. */
struct pair pair_of(int client, int server);

/* A new blocking connection that has carried nothing. */
struct pair pair_connect(void);

/* A new blocking connection, warmed up. */
struct pair pair_fast(void);

/* Reads everything that is unread. Both ends must be blocking, here and below. */
void pair_drain(struct pair *pair);

/* Drains, then plays ping-pong until the expected path is in force at both ends and has carried
 * a message each way. Fails if that does not happen. */
void pair_warm_up(struct pair *pair);

/* Sends `length` bytes (up to a few KiB) to a drained peer and waits until they have arrived.
 * Fails unless the expected path carried them. */
void leave_unread(struct end *from, struct end *to, size_t length);

/* The same in both directions. */
void pair_leave_unread(struct pair *pair, size_t length);

/* Plays ping-pong with messages of `length` bytes. */
void pair_exchange(struct pair *pair, unsigned rounds, size_t length);

void pair_close(struct pair *pair);

void end_send(struct end *end, size_t length);
void end_receive(struct end *end, size_t length);

/* Waits until FIONREAD reports at least `length` bytes. */
void await_unread(int fd, size_t length);
