#include "fabric.h"

void ping_pong(struct pair *pair, int rounds)
{
    pair_exchange(pair, rounds, 100);
}

void set_option(int fd, int level, int name, int value)
{
    CHECK_OK(setsockopt(fd, level, name, &value, sizeof value));
}

void limit_as_nobody(int resource, rlim_t value)
{
    CHECK_OK(setrlimit(resource, &(struct rlimit){value, value}));
    if (getuid() == 0)
        CHECK_OK(setuid(NOBODY));
}

bool in_child(bool (*body)(long), long argument)
{
    bool *result = shared_memory(sizeof *result);
    fflush(stdout);
    pid_t child = CHECK_OK(fork());
    if (child == 0) {
        *result = body(argument);
        exit(EXIT_SUCCESS);
    }
    await_success(child);
    return *result;
}
