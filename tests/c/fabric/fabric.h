/* The RDMA layer under faults. Cases run with RSRS_CONNECT=rdma-first, bar those for promotion. */
#pragma once

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/support.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))

enum { KIB = 1024, NOBODY = 65534 };

/* common.c */
void ping_pong(struct pair *pair, int rounds);
void set_option(int fd, int level, int name, int value);
/* Root is exempt from resource limits, so this also switches to an unprivileged user. */
void limit_as_nobody(int resource, rlim_t value);
/* Runs `body` in a child, which must succeed. Returns what `body` did. */
bool in_child(bool (*body)(long), long argument);

/* shim.c: makes the RDMA libraries fail. Call it before their first use. */

/* The set-up call with this number fails, and so does its function from then on. */
void shim_fail_from(long call);
/* That function's name, or NULL if the call has not been made. */
const char *shim_failed(void);
/* How many regions have been registered. */
long shim_registrations(void);
