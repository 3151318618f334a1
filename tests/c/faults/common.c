#include "common.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <gnu/lib-names.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>

void chatter(struct pair *pair, unsigned rounds)
{
    pair_exchange(pair, rounds, PING);
}

struct pair pair_with_plain_server(void)
{
    struct pair pair = pair_connect();
    CHECK_OK(setsockopt(pair.server.fd, SOL_SOCKET, SO_TIMESTAMP, &(int){1}, sizeof(int)));
    return pair;
}

void check_reason(int fd, const char *reason, const char *file, int line)
{
    struct path_info info = path_info(fd);
    if (path_library_loaded() && (info.path != PATH_TCP || strcmp(info.reason, reason) != 0))
        check_fail(file, line, "descriptor %d is on path %u for \"%s\", not on TCP for \"%s\"", fd,
                   info.path, info.reason, reason);
}

void *unhooked(const char *name)
{
    void *function = dlsym(dlopen(LIBC_SO, RTLD_NOW | RTLD_NOLOAD), name);
    CHECK(function != NULL);
    return function;
}

void limit_resource(int resource, unsigned long long most)
{
    CHECK_OK(setrlimit(resource, &(struct rlimit){most, most}));
}

int open_descriptors(void)
{
    int count = 0;
    for (int fd = 0; fd < FD_SETSIZE; fd++)
        count += fcntl(fd, F_GETFD) >= 0;
    return count;
}

struct segment find_segment(unsigned long known)
{
    struct segment segment;
    FILE *maps = fopen("/proc/self/maps", "r");
    CHECK(maps != NULL);
    for (char line[512]; fgets(line, sizeof line, maps);) {
        CHECK_EQ(sscanf(line, "%63s %*s %*s %*s %lu", segment.range, &segment.inode), 2);
        if (strstr(line, "/memfd:rsrs") && segment.inode != known) {
            fclose(maps);
            return segment;
        }
    }
    FAIL("no lane is mapped");
}
