#include "path.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "check.h"

static const char *const path_names[] = {"tcp", "shm", "rdma"};
static int (*socket_info)(int fd, struct path_info *info, size_t size);
static enum path expected;
static bool is_direct;

/* Done up front, because cases later clear the environment or install seccomp filters. */
__attribute__((constructor)) static void read_settings(void)
{
    socket_info = dlsym(RTLD_DEFAULT, "rsrs_socket_info");
    const char *name = getenv("TEST_PATH") ?: "tcp";
    while (strcmp(name, path_names[expected]) != 0)
        if (++expected > PATH_RDMA)
            FAIL("TEST_PATH=%s is not tcp, shm or rdma", name);
    is_direct = expected == PATH_RDMA && strcmp(getenv("RSRS_CONNECT") ?: "", "rdma-first") == 0;
}

enum path path_expected(void)
{
    return expected;
}

bool path_is_direct(void)
{
    return is_direct;
}

bool path_is_promoted_rdma(void)
{
    return expected == PATH_RDMA && !is_direct;
}

bool path_library_loaded(void)
{
    return socket_info != NULL;
}

struct path_info path_info(int fd)
{
    int saved_errno = errno;
    struct path_info info = {0};
    if (socket_info && socket_info(fd, &info, sizeof info) < 0)
        info = (struct path_info){.reason = "(not followed)"};
    errno = saved_errno;
    return info;
}

uint64_t path_fast_sent(int fd)
{
    struct path_info info = path_info(fd);
    return info.shm_sent + info.rdma_sent;
}

uint64_t path_fast_received(int fd)
{
    struct path_info info = path_info(fd);
    return info.shm_received + info.rdma_received;
}

void path_check(int fd, const char *file, int line)
{
    struct path_info info = path_info(fd);
    if (info.path != expected)
        check_fail(file, line, "descriptor %d is on %s instead of %s: %s", fd,
                   info.path <= PATH_RDMA ? path_names[info.path] : "no known path",
                   path_names[expected], socket_info ? info.reason : "the library is not loaded");
}

void path_check_carried(int fd, uint64_t sent, uint64_t received, const char *file, int line)
{
    if (expected == PATH_TCP)
        return;
    struct path_info info = path_info(fd);
    unsigned long long did_send = expected == PATH_SHM ? info.shm_sent : info.rdma_sent;
    unsigned long long did_receive = expected == PATH_SHM ? info.shm_received : info.rdma_received;
    if (did_send < sent || did_receive < received)
        check_fail(file, line, "descriptor %d sent %llu and received %llu on %s, not %llu and %llu",
                   fd, did_send, did_receive, path_names[expected], (unsigned long long)sent,
                   (unsigned long long)received);
}
