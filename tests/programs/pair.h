// Both ends of a loopback connection in one thread, for C and C++.
#include <arpa/inet.h>
#include <err.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : err(1, "line %d: %s", __LINE__, #condition))

// Either libc's calls or their r* twins.
struct calls {
  int (*bind)(int, const struct sockaddr *, socklen_t);
  int (*listen)(int, int);
  int (*getsockname)(int, struct sockaddr *, socklen_t *);
  int (*connect)(int, const struct sockaddr *, socklen_t);
  int (*accept)(int, struct sockaddr *, socklen_t *);
  ssize_t (*write)(int, const void *, size_t);
  int (*poll)(struct pollfd *, nfds_t, int);
  ssize_t (*recv)(int, void *, size_t, int);
  int (*close)(int);
};

static const struct calls LIBC = {bind, listen, getsockname, connect, accept, write, poll, recv, close};

static inline void open_pair(int (*make)(int, int, int), const struct calls *calls, int ends[2]) {
  static struct sockaddr_in zero;
  struct sockaddr_in address = zero;
  socklen_t size = sizeof address;
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  int listener = make(AF_INET, SOCK_STREAM, 0);
  CHECK(calls->bind(listener, (struct sockaddr *)&address, size) == 0);
  CHECK(calls->listen(listener, 1) == 0);
  CHECK(calls->getsockname(listener, (struct sockaddr *)&address, &size) == 0);
  CHECK((ends[0] = make(AF_INET, SOCK_STREAM, 0)) >= 0);
  CHECK(calls->connect(ends[0], (struct sockaddr *)&address, size) == 0);
  CHECK((ends[1] = calls->accept(listener, NULL, NULL)) >= 0);
  CHECK(calls->close(listener) == 0);
}

// Enough checked messages in each direction to make the connection busy.
static inline void exchange(const struct calls *calls, const int ends[2]) {
  for (long sent = 0; sent < 5000; sent++) {
    struct pollfd reader = {ends[1 - sent % 2], POLLIN, 0};
    long received = -1;
    CHECK(calls->write(ends[sent % 2], &sent, sizeof sent) == sizeof sent);
    CHECK(calls->poll(&reader, 1, -1) == 1 && reader.revents == POLLIN);
    CHECK(calls->recv(reader.fd, &received, sizeof received, MSG_WAITALL) == sizeof received);
    CHECK(received == sent);
  }
}

static inline void close_pair(const struct calls *calls, const int ends[2]) {
  CHECK(calls->close(ends[0]) == 0 && calls->close(ends[1]) == 0);
}
