/* The calls of rdma-core's API that libc has no name for. */
#pragma once

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <rsrs.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "support/support.h"

/* Older versions of librdmacm lack these, so only the preloaded library resolves them. */
#pragma weak repoll_create
#pragma weak repoll_ctl
#pragma weak repoll_wait
#pragma weak rsrs_socket_info

/* An unconnected stream rsocket in the family of TEST_ADDRESS. */
int stream_rsocket(void);

/* Binds to a free port of TEST_ADDRESS, and says which. */
struct address bind_anywhere(int fd);

/* Connects `client` to `listener`, which is closed afterwards. */
struct pair join(int listener, int client);

void set_option(int fd, int level, int name, int value);
int get_option(int fd, int level, int name);

/* Sends a byte and receives it, which orders all that `from` did before. */
void signal_peer(int from, int to);
