/* Promotion of TCP connections to RDMA, at a scale and with faults that the other suites lack. */
#pragma once

#include <netinet/in.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "support/support.h"

enum { PING = 16, PIECE = 16 * 1024 };

/* Parses a numeric IPv4 or IPv6 address and a port, from a role's arguments. */
struct address address_from(const char *host, const char *port);

/* Sets IP_TOS to TEST_CLASS. */
void set_class(int fd);

/* Listens there, and says so on standard output. */
int listen_at(const struct address *address);

/* The end of a connection whose other end is in another process. */
struct end end_of(int fd, bool is_client);

void round_trip(struct pair *pair);


/* Plays ping-pong for longer than a connection needs to count as busy. */
void keep_busy(struct pair *pair);

/* Keeps the pair busy, and checks that `fd` is still on TCP, for this reason. */
void expect_reason(struct pair *pair, int fd, const char *reason);
