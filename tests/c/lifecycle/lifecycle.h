/* Measurements, and a peer in another process. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include "support/support.h"

/* usage.c */
long count_entries(const char *folder);
long count_lines(const char *file);
/* The number after `label` in a file such as /proc/self/status. */
long read_field(const char *file, const char *label);
long thread_switches(pid_t thread);
/* Makes a harmless system call that shows in strace as "mark-NAME". */
void mark_trace(const char *name);

/* allocations.c */
long allocations(void);

/* peer.c */

/* Forks a process that accepts `connections` and echoes on each in a thread, until it is closed.
 * Call it before there is any socket: one that crosses a fork leaves the fast path. */
pid_t start_echo_process(struct address *address, int connections);
/* Echoes until end of file. */
void echo(int fd);
/* An end whose peer echoes. */
struct end echoed_end(int fd, uint64_t key);
void round_trip(struct end *end, size_t length);
/* Sent and received on a fast path. */
uint64_t fast_bytes(int fd);
/* Makes round trips until the expected path is in force and has carried new bytes. One direction is
 * enough: two ends that share a CPU may always find the same one asleep. */
void warm_up(struct end *end);
