/* What _FORTIFY_SOURCE turns calls into. glibc declares these only for fortified builds. */
#pragma once

#include "fixture.h"

ssize_t __read_chk(int fd, void *buffer, size_t length, size_t capacity);
ssize_t __recv_chk(int fd, void *buffer, size_t length, size_t capacity, int flags);
ssize_t __recvfrom_chk(int fd, void *buffer, size_t length, size_t capacity, int flags,
                       __SOCKADDR_ARG address, socklen_t *address_length);
int __poll_chk(struct pollfd *fds, nfds_t count, int timeout, size_t capacity);
int __ppoll_chk(struct pollfd *fds, nfds_t count, const struct timespec *timeout,
                const sigset_t *mask, size_t capacity);
int __dprintf_chk(int fd, int flag, const char *format, ...);
int __vdprintf_chk(int fd, int flag, const char *format, __gnuc_va_list arguments);
