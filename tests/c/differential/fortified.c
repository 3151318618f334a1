/* The fortified calls still abort on an overflow. Their normal use is with the plain variants. */
#include "fortified.h"

#include <sys/resource.h>

#include "remote.h"

static void expect_abort(void (*overflow)(struct end *))
{
    CHECK_OK(setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}));
    await_killed(remote_start(overflow).process, SIGABRT);
}

/* The buffers are really large enough, so a missed check shows as a clean exit. */
#define OVERFLOW_CASE(name, call)                                 \
    static void overflow_##name(struct end *end)                  \
    {                                                             \
        struct pollfd buffer[2] = {{.fd = end->fd, .events = POLLIN}, {.fd = -1}}; \
        CHECK_OK(close(STDERR_FILENO));                           \
        call;                                                     \
    }                                                             \
    CASE(name##_aborts_on_overflow)                               \
    {                                                             \
        expect_abort(overflow_##name);                            \
    }

OVERFLOW_CASE(read_chk, __read_chk(end->fd, buffer, 2, 1))
OVERFLOW_CASE(recv_chk, __recv_chk(end->fd, buffer, 2, 1, 0))
OVERFLOW_CASE(recvfrom_chk, __recvfrom_chk(end->fd, buffer, 2, 1, 0, NULL, NULL))
OVERFLOW_CASE(poll_chk, __poll_chk(buffer, 2, 0, sizeof *buffer))
OVERFLOW_CASE(ppoll_chk, __ppoll_chk(buffer, 2, NULL, NULL, sizeof *buffer))
