#include "process.h"

#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "check.h"

int64_t now_us(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000) + now.tv_nsec / 1000;
}

int64_t now_ms(void)
{
    return now_us() / 1000;
}

void *shared_memory(size_t size)
{
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

const char *own_program(void)
{
    static char path[PATH_MAX];
    if (!path[0])
        CHECK_OK(readlink("/proc/self/exe", path, sizeof path - 1));
    return path;
}

static int reap(pid_t child)
{
    int status;
    CHECK_EQ(TEMP_FAILURE_RETRY(waitpid(child, &status, 0)), child);
    return status;
}

void await_success(pid_t child)
{
    int status = reap(child);
    if (WIFSIGNALED(status))
        FAIL("the child was ended by: %s", strsignal(WTERMSIG(status)));
    CHECK_EQ(WEXITSTATUS(status), 0);
}

void await_killed(pid_t child, int signal)
{
    int status = reap(child);
    if (!WIFSIGNALED(status))
        FAIL("the child exited with %d", WEXITSTATUS(status));
    CHECK_EQ(WTERMSIG(status), signal);
}

void fork_briefly(void)
{
    pid_t child = CHECK_OK(fork());
    if (child == 0)
        _exit(EXIT_SUCCESS);
    await_success(child);
}

void await_asleep(pid_t thread)
{
    char path[64], stat[512];
    snprintf(path, sizeof path, "/proc/%d/stat", thread);
    int fd = CHECK_OK(open(path, O_RDONLY | O_CLOEXEC));
    for (;;) {
        stat[CHECK_OK(pread(fd, stat, sizeof stat - 1, 0))] = '\0';
        const char *name_end = strrchr(stat, ')');
        if (name_end && name_end[2] == 'S')
            break;
        if (name_end && name_end[2] == 'Z')
            FAIL("%d has ended instead of going to sleep", thread);
        sched_yield();
    }
    CHECK_OK(close(fd));
}

long pinned_kib(void)
{
    FILE *status = fopen("/proc/self/status", "re");
    CHECK(status);
    long pinned = -1;
    for (char line[256]; fgets(line, sizeof line, status);)
        sscanf(line, "VmPin: %ld", &pinned);
    CHECK_EQ(fclose(status), 0);
    return CHECK_OK(pinned);
}
