/*
 * rsrs: the rsocket API, over RDMA, shared memory or kernel TCP. Link with -lrsrs.
 *
 * Each call takes the arguments and gives the results of the libc call without the leading "r":
 * on failure, -1 with errno set as Linux would. An rsocket is a real file descriptor, so libc's
 * own calls work on it too, and the calls here accept any other descriptor. All are thread-safe.
 *
 * A connection goes over RDMA when the peer can be reached that way, whether it uses this library
 * or rdma-core's rsockets. Otherwise it starts on kernel TCP and, once busy, moves to shared memory
 * if the peer is on this host and uses this library. rsrs_socket_info() tells which.
 *
 * A connection that was made directly over RDMA cannot follow a fork: in the child, data calls fail
 * with EOPNOTSUPP, rpoll() reports POLLERR and rclose() succeeds. The parent's is unharmed.
 *
 * SPDX-License-Identifier: MIT
 */
#ifndef RSRS_H
#define RSRS_H

#include <errno.h>
#include <poll.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/select.h>
#include <sys/socket.h>
#include <sys/types.h>
#include <sys/uio.h>

/* rdma-core's header defines the same enumerators, which C allows only once. Where it is
 * installed it goes first, so that a program may include both headers in either order. */
#if defined(__has_include)
#if __has_include(<rdma/rsocket.h>)
#include <rdma/rsocket.h>
#endif
#endif

#ifndef SOL_RDMA
/* The level of the options below, for rsetsockopt() and rgetsockopt(). Set them before the socket
 * connects; accepted sockets inherit them. All but RDMA_ROUTE take a 32-bit integer. */
#define SOL_RDMA 0x10000
enum {
  RDMA_SQSIZE,    /* depth of the send queue */
  RDMA_RQSIZE,    /* depth of the receive queue */
  RDMA_INLINE,    /* largest message that is sent inline, in bytes */
  RDMA_IOMAPSIZE, /* how many buffers the peer's riomap() can expose at once */
  RDMA_ROUTE      /* array of struct ibv_path_data that replaces route resolution */
};
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Connections ---- */

/* Makes a socket and returns its descriptor. `domain` is AF_INET or AF_INET6; `type` is
 * SOCK_STREAM, optionally with SOCK_NONBLOCK and SOCK_CLOEXEC. It needs no RDMA device.
 * `domain` may also be AF_IB, for a stream that exists on RDMA alone.
 *
 * SOCK_DGRAM makes a datagram rsocket, which talks only to other datagram rsockets. It sends at most
 * 2032 bytes at once (2020 over IPv6), and fails with EMSGSIZE beyond that. */
int rsocket(int domain, int type, int protocol);

/* Gives the socket its local address. Port 0 picks a free port. */
int rbind(int socket, const struct sockaddr *addr, socklen_t addrlen);

/* Listens on TCP and, unless the address is loopback or there is no device, on RDMA too. */
int rlisten(int socket, int backlog);

/* Takes the next connection and returns its descriptor. `addr` and `addrlen` may be NULL.
 * A non-blocking listener fails with EAGAIN when none is waiting. */
int raccept(int socket, struct sockaddr *addr, socklen_t *addrlen);

/* Connects over RDMA, or else over TCP; the setting RSRS_CONNECT changes that order.
 * A non-blocking socket fails with EINPROGRESS: wait for POLLOUT, then read SO_ERROR. */
int rconnect(int socket, const struct sockaddr *addr, socklen_t addrlen);

/* Ends receiving (SHUT_RD), sending (SHUT_WR) or both (SHUT_RDWR). The peer reads what was
 * sent before, then end of file. */
int rshutdown(int socket, int how);

/* Releases the descriptor. Closing the last one of a connection ends it. */
int rclose(int socket);

/* ---- Receiving ----
 * Each returns the number of bytes received, which may be fewer than asked for, or 0 at end of
 * file. With nothing to read it blocks, or fails with EAGAIN if the socket is non-blocking. */

/* Receives into one buffer. `flags` takes MSG_DONTWAIT, MSG_PEEK and MSG_WAITALL, among others. */
ssize_t rrecv(int socket, void *buf, size_t len, int flags);

/* Like rrecv(). A stream names no sender: *addrlen, if given, becomes 0. */
ssize_t rrecvfrom(int socket, void *buf, size_t len, int flags, struct sockaddr *src_addr,
                  socklen_t *addrlen);

/* Like rrecv(), filling the buffers of msg->msg_iov in order. */
ssize_t rrecvmsg(int socket, struct msghdr *msg, int flags);

/* rrecv() with no flags. */
ssize_t rread(int socket, void *buf, size_t count);

/* Like rread(), filling `iovcnt` buffers in order. */
ssize_t rreadv(int socket, const struct iovec *iov, int iovcnt);

/* ---- Sending ----
 * Each returns the number of bytes accepted; the buffers may be reused at once. A blocking socket
 * waits for room for all of them. A non-blocking one takes what fits, or fails with EAGAIN.
 * Once sending has ended, each fails with EPIPE and raises SIGPIPE. */

/* Sends from one buffer. `flags` takes MSG_DONTWAIT and MSG_NOSIGNAL, among others. */
ssize_t rsend(int socket, const void *buf, size_t len, int flags);

/* Like rsend(). A connected stream ignores the address. */
ssize_t rsendto(int socket, const void *buf, size_t len, int flags,
                const struct sockaddr *dest_addr, socklen_t addrlen);

/* Like rsend(), from the buffers of msg->msg_iov in order. */
ssize_t rsendmsg(int socket, const struct msghdr *msg, int flags);

/* rsend() with no flags. */
ssize_t rwrite(int socket, const void *buf, size_t count);

/* Like rwrite(), from `iovcnt` buffers in order. */
ssize_t rwritev(int socket, const struct iovec *iov, int iovcnt);

/* ---- Waiting ----
 * All take any mix of rsockets and other descriptors, and return 0 when the time is up.
 * Several threads may wait for the same socket at once. */

/* Waits up to `timeout` milliseconds, or for ever if it is negative. Returns the number of
 * entries whose `revents` is not zero. */
int rpoll(struct pollfd *fds, nfds_t nfds, int timeout);

/* Waits up to `timeout`, or for ever if it is NULL. Leaves the ready descriptors in the sets,
 * and returns how many bits remain set. */
int rselect(int nfds, fd_set *readfds, fd_set *writefds, fd_set *exceptfds,
            struct timeval *timeout);

/* Makes an epoll set, which rclose() closes. `flags` is 0 or EPOLL_CLOEXEC, as for
 * epoll_create1(). */
int repoll_create(int flags);

/* Adds, changes or removes a descriptor. EPOLLET, EPOLLONESHOT and EPOLLRDHUP work too. */
int repoll_ctl(int epfd, int op, int fd, struct epoll_event *event);

/* Waits up to `timeout` milliseconds, or for ever if it is negative. Returns the number of
 * events stored, at most `maxevents`. */
int repoll_wait(int epfd, struct epoll_event *events, int maxevents, int timeout);

/* ---- Addresses and options ---- */

/* Gives the peer's address, or fails with ENOTCONN. */
int rgetpeername(int socket, struct sockaddr *addr, socklen_t *addrlen);

/* Gives the local address. */
int rgetsockname(int socket, struct sockaddr *addr, socklen_t *addrlen);

/* Sets an option of the kernel's levels (SOL_SOCKET, IPPROTO_TCP and so on) or of SOL_RDMA. */
int rsetsockopt(int socket, int level, int optname, const void *optval, socklen_t optlen);

/* Reads an option. *optlen is the room in `optval` before the call, and the size used after. */
int rgetsockopt(int socket, int level, int optname, void *optval, socklen_t *optlen);

/* Controls the descriptor; F_SETFL with O_NONBLOCK makes the socket non-blocking. */
int rfcntl(int socket, int cmd, ...);

/* ---- Direct placement ----
 * The peer writes straight into a buffer of ours, with no receive call. All three fail with
 * ENOTSUP unless the connection was made directly over RDMA. */

/* Exposes `len` bytes at `buf` to the peer's riowrite() if `prot` is PROT_WRITE, and not if it is
 * PROT_NONE. The peer's RDMA_IOMAPSIZE bounds how many buffers are exposed at once (ENOMEM). The
 * buffer appears at `offset`, or at its own address if that is -1, and the peer knows of it before
 * it receives any later byte. Returns the offset, or -1. `flags` is unused. */
off_t riomap(int socket, void *buf, size_t len, int prot, int flags, off_t offset);

/* Withdraws a buffer, named exactly as it was to riomap(). So does the last rclose(). A write that
 * is under way then ends the connection. */
int riounmap(int socket, void *buf, size_t len);

/* Writes into the peer's buffers at `offset`. The peer is not told: follow it with rsend().
 * Returns the number of bytes written, which is short or 0 where no buffer is mapped, or
 * (size_t)-1. It blocks as rsend() does, takes MSG_DONTWAIT, and raises no SIGPIPE. */
size_t riowrite(int socket, const void *buf, size_t count, off_t offset, int flags);

/* ---- Which path carries a connection ---- */

enum { RSRS_PATH_TCP = 0, RSRS_PATH_SHM = 1, RSRS_PATH_RDMA = 2 };

/* Later versions may add fields at the end. */
struct rsrs_socket_info {
  uint32_t path;   /* the RSRS_PATH_* in force now */
  char reason[28]; /* why it is on TCP, as a stable code such as "not-busy"; "" on a fast path */
  /* Bytes on each path. On shared memory some still go over TCP, as when the reader sleeps.
   * Those that the writer takes back out of the ring count as shm_sent, and as tcp_received. */
  uint64_t tcp_sent, tcp_received;
  uint64_t shm_sent, shm_received;
  uint64_t rdma_sent, rdma_received;
  uint64_t sleeps;       /* how often a call went to sleep for this socket */
  uint64_t gate_wakeups; /* how often another thread woke such a sleeper to look again */
};

/* The function shares its name with the structure, as stat() does. */
#if defined(__cplusplus) && defined(__GNUC__)
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wshadow"
#endif

/* Fills at most `size` bytes of `info`: pass sizeof *info. Returns 0, or -1 with ENOTSOCK for a
 * descriptor that the library does not follow. */
int rsrs_socket_info(int fd, struct rsrs_socket_info *info, size_t size);

#if defined(__cplusplus) && defined(__GNUC__)
#pragma GCC diagnostic pop
#endif

#ifdef __cplusplus
}
#endif

#endif /* RSRS_H */
