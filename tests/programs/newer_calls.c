/* The calls that glibc 2.17 lacks, for linking the differential suite against it. They go through syscall(), as those of
 * a program for such a system do. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

int close_range(unsigned first, unsigned last, int flags)
{
    return syscall(SYS_close_range, first, last, flags);
}

void closefrom(int first)
{
    if (close_range(first, ~0u, 0) < 0)
        for (int fd = first, end = getdtablesize(); fd < end; fd++)
            close(fd);
}

int epoll_pwait2(int set, struct epoll_event *events, int room, const struct timespec *timeout,
                 const sigset_t *mask)
{
    return syscall(SYS_epoll_pwait2, set, events, room, timeout, mask, _NSIG / 8);
}

int execveat(int folder, const char *path, char *const arguments[], char *const environment[], int flags)
{
    return syscall(SYS_execveat, folder, path, arguments, environment, flags);
}

long own_fcntl64(int fd, int command, long argument) __asm__("fcntl64");
long own_fcntl64(int fd, int command, long argument)
{
    return syscall(SYS_fcntl, fd, command, argument);
}

pid_t gettid(void)
{
    return syscall(SYS_gettid);
}

int tgkill(pid_t process, pid_t thread, int signal)
{
    return syscall(SYS_tgkill, process, thread, signal);
}

int memfd_create(const char *name, unsigned flags)
{
    return syscall(SYS_memfd_create, name, flags);
}

ssize_t preadv2(int fd, const struct iovec *parts, int count, off_t offset, int flags)
{
    return syscall(SYS_preadv2, fd, parts, count, offset, 0, flags);
}

ssize_t pwritev2(int fd, const struct iovec *parts, int count, off_t offset, int flags)
{
    return syscall(SYS_pwritev2, fd, parts, count, offset, 0, flags);
}

ssize_t preadv64v2(int fd, const struct iovec *parts, int count, off64_t offset, int flags)
{
    return preadv2(fd, parts, count, offset, flags);
}

ssize_t pwritev64v2(int fd, const struct iovec *parts, int count, off64_t offset, int flags)
{
    return pwritev2(fd, parts, count, offset, flags);
}

const char *strerrorname_np(int error)
{
    return strerror(error);
}
