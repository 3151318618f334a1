/* A library whose constructor notes which of the newer calls exist, and whose destructor uses those. It ends the process
 * with status 1 if one of them misbehaves. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdbool.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/wait.h>
#include <unistd.h>

#define WEAK(name, ...)                                                                            \
    extern int weak_##name(__VA_ARGS__) __asm__(#name) __attribute__((weak));                      \
    static bool has_##name;                                                                        \
    __attribute__((constructor)) static void look_for_##name(void)                                 \
    {                                                                                              \
        has_##name = weak_##name != NULL;                                                          \
    }

WEAK(_Fork, void)
WEAK(close_range, unsigned, unsigned, int)
WEAK(closefrom, int)
WEAK(epoll_pwait2, int, struct epoll_event *, int, const struct timespec *, const sigset_t *)
WEAK(execveat, int, const char *, char **, char **, int)
WEAK(memfd_create, const char *, unsigned)
WEAK(pidfd_open, pid_t, unsigned)
WEAK(pidfd_spawn, int *, const char *, void *, void *, char **, char **)

#define CHECK(name, works)                                                                         \
    if (has_##name && !(works))                                                                    \
    perror(#name), _exit(1)

static bool forks(void)
{
    int status, child = weak__Fork();
    if (child == 0)
        _exit(7);
    return child > 0 && waitpid(child, &status, 0) == child && WEXITSTATUS(status) == 7;
}

static bool is_closed(int fd)
{
    return fcntl(fd, F_GETFD) < 0;
}

/* Before glibc 2.24, a spawn tells of a missing program only by this exit status. */
enum { NOT_FOUND = 127 };

static int status_of(const char *path, char **words)
{
    int pidfd = -1, status, error = weak_pidfd_spawn(&pidfd, path, NULL, NULL, words, (char *[]){NULL});
    if (error != 0)
        return error == ENOENT ? NOT_FOUND : -1;
    return wait(&status) > 0 && !is_closed(pidfd) ? WEXITSTATUS(status) : -1;
}

__attribute__((destructor)) static void use_what_was_found(void)
{
    char *words[] = {"absent", NULL};
    struct epoll_event event;
    sigset_t mask;
    sigemptyset(&mask);
    int set = epoll_create1(0), spare = dup2(set, 200);

    CHECK(_Fork, forks());
    CHECK(close_range, weak_close_range(spare, spare, 0) == 0 && is_closed(spare));
    CHECK(closefrom, (weak_closefrom(dup2(set, spare)), is_closed(spare)));
    /* Linux has this call only since 5.11. */
    CHECK(epoll_pwait2, weak_epoll_pwait2(set, &event, 1, &(struct timespec){0}, &mask) == 0 || errno == ENOSYS);
    CHECK(execveat, weak_execveat(AT_FDCWD, "/absent", words, words + 1, 0) < 0 && errno == ENOENT);
    CHECK(memfd_create, weak_memfd_create("early", 0) >= 0);
    CHECK(pidfd_open, weak_pidfd_open(getpid(), 0) >= 0);
    CHECK(pidfd_spawn, status_of("/absent", words) == NOT_FOUND);
    CHECK(pidfd_spawn, status_of("/bin/sh", (char *[]){"sh", "-c", "exit 7", NULL}) == 7);
}
