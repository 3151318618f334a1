/* Byte streams in which each byte depends on the stream's key and on its own position, so that a
 * reader notices any byte that is lost, repeated, reordered or meant for another connection. */
#pragma once

#include <stddef.h>
#include <stdint.h>

struct stream {
    uint64_t key;
    uint64_t offset;
};

/* These two leave the offset alone: for writes that may be partial, and for peeks. */
void stream_fill(const struct stream *stream, void *buffer, size_t length);
void stream_compare(const struct stream *stream, const void *buffer, size_t length);

/* These two advance it. */
void stream_produce(struct stream *stream, void *buffer, size_t length);
void stream_consume(struct stream *stream, const void *buffer, size_t length);

/* Write, or read and verify, exactly `length` bytes on a blocking descriptor of any kind. */
void stream_write(struct stream *stream, int fd, size_t length);
void stream_read(struct stream *stream, int fd, size_t length);
