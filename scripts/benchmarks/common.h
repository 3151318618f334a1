// What the load programs share: clocks, sockets on loopback, and the figures that they print.
#pragma once
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : err(1, "%s", #condition))

enum { SIZE = 64, EVENTS = 256, SECOND = 1000000000 };

static inline long nanoseconds(clockid_t clock) {
  struct timespec time;
  CHECK(clock_gettime(clock, &time) == 0);
  return time.tv_sec * SECOND + time.tv_nsec;
}

// The CPU time of all threads of this process and of those in a list such as "12,34".
static inline long cpu_nanoseconds(char *pids) {
  long total = nanoseconds(CLOCK_PROCESS_CPUTIME_ID);
  for (pid_t pid; (pid = strtol(pids, &pids, 10)); pids += *pids == ',') {
    clockid_t clock;
    if (clock_getcpuclockid(pid, &clock)) errx(1, "process %d is gone", pid);
    total += nanoseconds(clock);
  }
  return total;
}

static inline void allow_many_files(void) {
  struct rlimit files;
  CHECK(getrlimit(RLIMIT_NOFILE, &files) == 0);
  files.rlim_cur = files.rlim_max;
  CHECK(setrlimit(RLIMIT_NOFILE, &files) == 0);
}

static inline void set_option(int fd, int level, int name) {
  CHECK(setsockopt(fd, level, name, &(int){1}, sizeof(int)) == 0);
}

static inline struct sockaddr_in loopback(int port) {
  return (struct sockaddr_in){
      .sin_family = AF_INET, .sin_port = htons(port), .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
}

static inline int listen_on(int port) {
  struct sockaddr_in address = loopback(port);
  int fd = socket(AF_INET, SOCK_STREAM, 0);
  set_option(fd, SOL_SOCKET, SO_REUSEADDR);
  set_option(fd, IPPROTO_TCP, TCP_NODELAY);
  CHECK(bind(fd, &address, sizeof address) == 0 && listen(fd, SOMAXCONN) == 0);
  return fd;
}

static inline int connect_to(int port) {
  struct sockaddr_in address = loopback(port);
  int fd = socket(AF_INET, SOCK_STREAM, 0);
  CHECK(fd >= 0);
  set_option(fd, IPPROTO_TCP, TCP_NODELAY);
  CHECK(connect(fd, &address, sizeof address) == 0);
  return fd;
}

static inline void watch(int set, int fd, int tag) {
  CHECK(epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {.fd = tag}}) == 0);
}

// Answers one message. Returns 0 once the peer has closed.
static inline int echo_once(int fd) {
  char buffer[SIZE];
  ssize_t size = read(fd, buffer, SIZE);
  CHECK(size > 0 ? write(fd, buffer, size) == size : size == 0 && close(fd) == 0);
  return size > 0;
}

// One request on each connection, then every reply.
static inline void echo_round(const int *fds, int count, long mark) {
  long request[SIZE / sizeof(long)] = {mark}, reply[SIZE / sizeof(long)];
  for (int i = 0; i < count; i++) CHECK(write(fds[i], request, SIZE) == SIZE);
  for (int i = 0; i < count; i++) {
    CHECK(recv(fds[i], reply, SIZE, MSG_WAITALL) == SIZE);
    if (memcmp(request, reply, SIZE)) errx(1, "wrong echo");
  }
}

// Nanoseconds, in 128 steps for each power of two: a percentile is exact to 1%.
enum { STEP_BITS = 7, STEPS = 1 << STEP_BITS, BUCKETS = 32 * STEPS };

struct histogram {
  long total;
  unsigned counts[BUCKETS];
};

static inline void record(struct histogram *histogram, long time) {
  int shift = 63 - __builtin_clzl(time | STEPS) - STEP_BITS;
  long bucket = shift * STEPS + (time >> shift);
  histogram->counts[bucket < BUCKETS ? bucket : BUCKETS - 1]++;
  histogram->total++;
}

static inline double percentile_us(const struct histogram *histogram, double share) {
  long bucket = 0, seen = histogram->counts[0];
  while (seen <= share * histogram->total && bucket < BUCKETS - 1)
    seen += histogram->counts[++bucket];
  int shift = bucket < STEPS ? 0 : bucket / STEPS - 1;
  return ((bucket - shift * STEPS) << shift) / 1e3;
}

static inline void report(const struct histogram *times, double operations, long elapsed, long cpu) {
  if (!times->total) errx(1, "nothing was measured");
  printf("rate %f\nmedian_us %f\np99_us %f\np999_us %f\ncpu_us %f\n", operations * SECOND / elapsed,
         percentile_us(times, 0.5), percentile_us(times, 0.99), percentile_us(times, 0.999),
         cpu / 1e3 / operations);
}
