#include "unseen.h"

#include <sys/param.h>
#include <sys/syscall.h>
#include <time.h>

#include "check.h"

long unseen_call(long number, long a, long b, long c, long d)
{
#if defined(__x86_64__)
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = 0;
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8)
                     : "rcx", "r11", "memory");
    return number;
#else
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b,
                     x2 __asm__("x2") = c, x3 __asm__("x3") = d, x4 __asm__("x4") = 0;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4) : "memory");
    return x0;
#endif
}

ssize_t unseen_read(int fd, void *buffer, size_t length)
{
    return unseen_call(SYS_read, fd, (long)buffer, length, 0);
}

ssize_t unseen_write(int fd, const void *buffer, size_t length)
{
    return unseen_call(SYS_write, fd, (long)buffer, length, 0);
}

void unseen_close(int fd)
{
    CHECK_EQ(unseen_call(SYS_close, fd, 0, 0, 0), 0);
}

short unseen_poll(int fd, short events, int timeout_ms)
{
    struct pollfd entry = {fd, events, 0};
    struct timespec timeout = {timeout_ms / 1000, timeout_ms % 1000 * 1000000L};
    CHECK_GE(unseen_call(SYS_ppoll, (long)&entry, 1, timeout_ms < 0 ? 0 : (long)&timeout, 0), 0);
    return entry.revents;
}

void unseen_stream_read(struct stream *stream, int fd, size_t length)
{
    char buffer[16 * 1024];
    for (ssize_t count; length > 0; length -= count) {
        count = unseen_read(fd, buffer, MIN(length, sizeof buffer));
        CHECK_GT(count, 0);
        stream_consume(stream, buffer, count);
    }
}

void unseen_stream_write(struct stream *stream, int fd, size_t length)
{
    char buffer[4096];
    CHECK_LE(length, sizeof buffer);
    stream_produce(stream, buffer, length);
    CHECK_EQ(unseen_write(fd, buffer, length), length);
}
