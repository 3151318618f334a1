/* System calls that the library cannot see, as Go or rustix make them. */
#pragma once

#include <poll.h>
#include <stddef.h>
#include <sys/types.h>

#include "stream.h"

/* Returns what the kernel does: minus the errno for a failure. */
long unseen_call(long number, long a, long b, long c, long d);

ssize_t unseen_read(int fd, void *buffer, size_t length);
ssize_t unseen_write(int fd, const void *buffer, size_t length);
void unseen_close(int fd);

/* Returns the events, or zero after the timeout. -1 waits for ever. */
short unseen_poll(int fd, short events, int timeout_ms);

/* Like stream_read and stream_write. */
void unseen_stream_read(struct stream *stream, int fd, size_t length);
void unseen_stream_write(struct stream *stream, int fd, size_t length);
