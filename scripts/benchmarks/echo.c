// 64-byte requests over loopback, for what the usual load generators cannot do: sleep between
// requests, keep connections idle, and measure CPU time without start-up. Plain libc calls only.
//
//   echo server PORT
//   echo client PORT SERVER_PID SECONDS BUSY IDLE RATE     RATE 0 is as fast as possible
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

// The warm-up is long enough for each busy connection to count as busy.
enum { SIZE = 64, EVENTS = 256, WARM_UP_ROUNDS = 300, SAMPLES = 1 << 20, SECOND = 1000000000 };

struct message {
  long sent_at;
  char padding[SIZE - sizeof(long)];
};

struct load {
  int busy, *fds;
  long interval, rounds;
  long *latencies;
};

static long nanoseconds(clockid_t clock) {
  struct timespec time;
  CHECK(clock_gettime(clock, &time) == 0);
  return time.tv_sec * SECOND + time.tv_nsec;
}

static void set_option(int fd, int level, int name) {
  CHECK(setsockopt(fd, level, name, &(int){1}, sizeof(int)) == 0);
}

static void watch(int set, int fd) {
  CHECK(epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {.fd = fd}}) == 0);
}

static void serve(const struct sockaddr_in *address) {
  int listener = socket(AF_INET, SOCK_STREAM, 0), set = epoll_create1(0);
  set_option(listener, SOL_SOCKET, SO_REUSEADDR);
  set_option(listener, IPPROTO_TCP, TCP_NODELAY);
  CHECK(bind(listener, address, sizeof *address) == 0 && listen(listener, SOMAXCONN) == 0);
  watch(set, listener);
  for (;;) {
    struct epoll_event events[EVENTS];
    int ready = epoll_wait(set, events, EVENTS, -1);
    CHECK(ready > 0);
    for (int i = 0; i < ready; i++) {
      int fd = events[i].data.fd;
      if (fd == listener) {
        watch(set, accept(listener, NULL, NULL));
        continue;
      }
      char buffer[SIZE];
      ssize_t size = read(fd, buffer, SIZE);
      CHECK(size > 0 ? write(fd, buffer, size) == size : size == 0 && close(fd) == 0);
    }
  }
}

// One request on every busy connection, then every reply. Returns the time at the end.
static long run_round(struct load *load, long now) {
  struct message request = {.sent_at = now}, reply;
  for (int i = 0; i < load->busy; i++) CHECK(write(load->fds[i], &request, SIZE) == SIZE);
  for (int i = 0; i < load->busy; i++) {
    CHECK(recv(load->fds[i], &reply, SIZE, MSG_WAITALL) == SIZE);
    if (memcmp(&request, &reply, SIZE)) errx(1, "wrong echo");
  }
  long end = nanoseconds(CLOCK_MONOTONIC);
  load->latencies[load->rounds++ % SAMPLES] = end - now;
  return end;
}

// Returns the time taken.
static long run_for(struct load *load, long duration) {
  long start = nanoseconds(CLOCK_MONOTONIC), now = start;
  for (load->rounds = 0; now - start < duration; now = run_round(load, now)) {
    if (!load->interval) continue;
    long due = start + (load->rounds + 1) * load->interval;
    struct timespec time = {due / SECOND, due % SECOND};
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &time, NULL);
    now = nanoseconds(CLOCK_MONOTONIC);
  }
  return now - start;
}

static int compare(const void *left, const void *right) {
  long a = *(const long *)left, b = *(const long *)right;
  return (a > b) - (a < b);
}

static void measure(struct load *load, pid_t server, long duration) {
  clockid_t server_clock;
  CHECK(clock_getcpuclockid(server, &server_clock) == 0);
  for (int i = 0; i < WARM_UP_ROUNDS; i++) run_round(load, i);
  run_for(load, duration / 5);

  long cpu = -nanoseconds(server_clock) - nanoseconds(CLOCK_PROCESS_CPUTIME_ID);
  long elapsed = run_for(load, duration);
  cpu += nanoseconds(server_clock) + nanoseconds(CLOCK_PROCESS_CPUTIME_ID);

  long samples = load->rounds < SAMPLES ? load->rounds : SAMPLES;
  double requests = (double)load->rounds * load->busy;
  qsort(load->latencies, samples, sizeof(long), compare);
  printf("requests %.0f\nrate %f\nmedian_us %f\np99_us %f\ncpu_us %f\n", requests,
         requests * SECOND / elapsed, load->latencies[samples / 2] / 1e3,
         load->latencies[samples * 99 / 100] / 1e3, cpu / 1e3 / requests);
}

static void run_client(const struct sockaddr_in *address, char **arguments) {
  int busy = atoi(arguments[2]), total = busy + atoi(arguments[3]), rate = atoi(arguments[4]);
  struct load load = {.busy = busy, .interval = rate ? SECOND / rate : 0};
  CHECK((load.fds = calloc(total, sizeof(int))) != NULL);
  CHECK((load.latencies = calloc(SAMPLES, sizeof(long))) != NULL);
  // The busy ones connect last, so that the server has accepted all others before they get a reply.
  for (int i = total - 1; i >= 0; i--) {
    CHECK((load.fds[i] = socket(AF_INET, SOCK_STREAM, 0)) >= 0);
    set_option(load.fds[i], IPPROTO_TCP, TCP_NODELAY);
    CHECK(connect(load.fds[i], address, sizeof *address) == 0);
  }
  measure(&load, atoi(arguments[0]), atof(arguments[1]) * SECOND);
  for (int i = 0; i < total; i++) CHECK(close(load.fds[i]) == 0);
}

int main(int argc, char **argv) {
  int is_server = argc == 3 && !strcmp(argv[1], "server");
  if (!is_server && (argc != 8 || strcmp(argv[1], "client")))
    errx(2, "usage: echo server PORT | echo client PORT SERVER_PID SECONDS BUSY IDLE RATE");

  struct rlimit files;
  CHECK(getrlimit(RLIMIT_NOFILE, &files) == 0);
  files.rlim_cur = files.rlim_max;
  CHECK(setrlimit(RLIMIT_NOFILE, &files) == 0);

  struct sockaddr_in address = {.sin_family = AF_INET,
                                .sin_port = htons(atoi(argv[2])),
                                .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
  if (is_server) serve(&address);
  run_client(&address, argv + 3);
}
