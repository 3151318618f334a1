/* What the cases within one process share. */
#pragma once

#include <stdbool.h>

#include "support/support.h"

/* Cases that need root. */
#define ROOT_CASE(name) TAGGED_CASE(name, "on-request root")

/* Enough for a connection to count as busy and to try for a fast path, at any setting. */
enum { BUSY_ROUNDS = 400, PING = 16 };

void chatter(struct pair *pair, unsigned rounds);

/* A connection whose server never comes to a rendezvous, like one without the library. */
struct pair pair_with_plain_server(void);

/* The descriptor is on TCP for this reason, if the library is loaded. */
#define CHECK_REASON(fd, reason) check_reason(fd, reason, __FILE__, __LINE__)
void check_reason(int fd, const char *reason, const char *file, int line);

/* libc's own definition, which the library does not see being called. */
void *unhooked(const char *name);

void limit_resource(int resource, unsigned long long most);
int open_descriptors(void);

struct segment {
    char range[64];
    unsigned long inode;
};

/* The mapping of a lane's memory, other than the one with this inode. */
struct segment find_segment(unsigned long known);
