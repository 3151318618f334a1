#include "fabric.h"

void ping_pong(struct pair *pair, int rounds)
{
    while (rounds--) {
        end_send(&pair->client, 100);
        end_receive(&pair->server, 100);
        end_send(&pair->server, 100);
        end_receive(&pair->client, 100);
    }
}

void set_option(int fd, int level, int name, int value)
{
    CHECK_OK(setsockopt(fd, level, name, &value, sizeof value));
}

long pinned_kib(void)
{
    FILE *status = fopen("/proc/self/status", "r");
    CHECK(status);
    long pinned = -1;
    for (char line[256]; fgets(line, sizeof line, status);)
        sscanf(line, "VmPin: %ld", &pinned);
    fclose(status);
    return CHECK_OK(pinned);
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
