#include "stream.h"

#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "check.h"
#include "random.h"

enum { WORD = sizeof(uint64_t), COMPARE_CHUNK = 1024, IO_CHUNK = 32 * 1024 };

static uint64_t word_at(uint64_t base, uint64_t offset)
{
    return random_mix(base + offset / WORD);
}

void stream_fill(const struct stream *stream, void *buffer, size_t length)
{
    uint64_t base = random_mix(stream->key + 1), offset = stream->offset;
    unsigned char *next = buffer;
    while (length > 0) {
        uint64_t word = word_at(base, offset);
        size_t skip = offset % WORD, count = MIN(WORD - skip, length);
        if (count == WORD)
            memcpy(next, &word, WORD);
        else
            memcpy(next, (unsigned char *)&word + skip, count);
        next += count;
        offset += count;
        length -= count;
    }
}

void stream_compare(const struct stream *stream, const void *buffer, size_t length)
{
    const unsigned char *actual = buffer;
    unsigned char expected[COMPARE_CHUNK];
    for (size_t done = 0; done < length; done += sizeof expected) {
        struct stream here = {stream->key, stream->offset + done};
        size_t count = MIN(sizeof expected, length - done);
        stream_fill(&here, expected, count);
        if (memcmp(expected, actual + done, count) == 0)
            continue;
        size_t at = 0;
        while (expected[at] == actual[done + at])
            at++;
        FAIL("wrong byte at stream offset %llu, %zu into %zu received: 0x%02x instead of 0x%02x",
             (unsigned long long)here.offset + at, done + at, length, actual[done + at],
             expected[at]);
    }
}

void stream_produce(struct stream *stream, void *buffer, size_t length)
{
    stream_fill(stream, buffer, length);
    stream->offset += length;
}

void stream_consume(struct stream *stream, const void *buffer, size_t length)
{
    stream_compare(stream, buffer, length);
    stream->offset += length;
}

void stream_write(struct stream *stream, int fd, size_t length)
{
    char buffer[IO_CHUNK];
    while (length > 0) {
        size_t count = MIN(sizeof buffer, length);
        stream_produce(stream, buffer, count);
        CHECK_EQ(write(fd, buffer, count), count);
        length -= count;
    }
}

void stream_read(struct stream *stream, int fd, size_t length)
{
    char buffer[IO_CHUNK];
    while (length > 0) {
        ssize_t count = read(fd, buffer, MIN(sizeof buffer, length));
        if (count <= 0)
            FAIL("read returned %zd with %zu bytes still due", count, length);
        stream_consume(stream, buffer, count);
        length -= count;
    }
}
