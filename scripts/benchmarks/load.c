// An epoll client with one request in flight on each connection.
//
//   load PROTOCOL PORT|PATH SERVER_PIDS SECONDS CONNECTIONS WARM_UP RATE LIFETIME
//
// WARM_UP   Unmeasured requests on each connection.
// RATE      0 is as fast as possible. Otherwise the loop is open: requests fall due at even
//           intervals, and a latency counts from then, even if no connection was free.
// LIFETIME  0 keeps the connections. Otherwise each is replaced after 1 to 2 times so many requests.
#include "common.h"

#include <errno.h>
#include <sys/prctl.h>
#include <sys/un.h>

#define ECHOED "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ\r\n"

enum { LONGEST_REPLY = 512, PATIENCE_MS = 20000 };

// A reply is complete, and right, once it has this ending.
static const struct protocol {
  const char *name, *request, *ending;
} PROTOCOLS[] = {
    {"echo", ECHOED, ECHOED},
    {"redis", "*2\r\n$3\r\nGET\r\n$16\r\nkey:__rand_int__\r\n", "$5\r\nvalue\r\n"},
    {"memcached", "get key\r\n", "\r\nvalue\r\nEND\r\n"},
    {"http", "GET /small HTTP/1.1\r\nHost: localhost\r\n\r\n", "\r\n\r\na small reply"},
};

struct connection {
  int fd, held;
  long due, left;
  char *partial;
};

static const struct protocol *protocol;
static const char *target;
static int set, count, lifetime;
static struct connection *connections;
// A queue of the connections that have no request in flight.
static struct connection **queue;
static long taken, returned;
static struct histogram times;

static void open_connection(struct connection *connection) {
  if (*target == '/') {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", target);
    connection->fd = socket(AF_UNIX, SOCK_STREAM, 0);
    CHECK(connect(connection->fd, &address, sizeof address) == 0);
  } else {
    connection->fd = connect_to(atoi(target));
  }
  connection->left = lifetime ? lifetime + rand() % (lifetime + 1) : -1;
  watch(set, connection->fd, connection - connections);
}

static void send_request(long due) {
  struct connection *connection = queue[taken++ % count];
  if (!connection->left) {
    CHECK(close(connection->fd) == 0);
    open_connection(connection);
  }
  connection->left--;
  connection->due = due;
  ssize_t size = strlen(protocol->request);
  CHECK(write(connection->fd, protocol->request, size) == size);
}

static void receive_reply(struct connection *connection) {
  char scratch[LONGEST_REPLY], *reply = connection->held ? connection->partial : scratch;
  ssize_t size = read(connection->fd, reply + connection->held, LONGEST_REPLY - connection->held);
  CHECK(size >= 0);
  if (!size) errx(1, "a wrong reply or none: %.*s", connection->held, reply);
  size += connection->held;
  ssize_t ending = strlen(protocol->ending);
  if (size >= ending && !memcmp(reply + size - ending, protocol->ending, ending)) {
    record(&times, nanoseconds(CLOCK_MONOTONIC) - connection->due);
    connection->held = 0;
    queue[returned++ % count] = connection;
    return;
  }
  if (!connection->partial) CHECK((connection->partial = malloc(LONGEST_REPLY)) != NULL);
  memmove(connection->partial, reply, size);
  connection->held = size;
}

// Waits for so many nanoseconds at most, or until a reply comes if `limit` is negative.
static void receive_replies(long limit) {
  struct epoll_event events[EVENTS];
  struct timespec time = {limit / SECOND, limit % SECOND};
  int ready = limit < 0 ? epoll_wait(set, events, EVENTS, PATIENCE_MS)
                        : epoll_pwait2(set, events, EVENTS, &time, NULL);
  CHECK(ready >= 0 || errno == EINTR);
  if (!ready && limit < 0) errx(1, "a reply is wrong or missing");
  for (int i = 0; i < ready; i++) receive_reply(&connections[events[i].data.fd]);
}

static void drain(void) {
  while (returned - taken < count) receive_replies(-1);
}

static void run_closed(long duration) {
  for (long end = nanoseconds(CLOCK_MONOTONIC) + duration, now;;) {
    if ((now = nanoseconds(CLOCK_MONOTONIC)) >= end) break;
    while (taken < returned) send_request(now);
    receive_replies(-1);
  }
  drain();
}

static void run_open(long duration, long interval) {
  long due = nanoseconds(CLOCK_MONOTONIC), end = due + duration;
  while (due < end) {
    long now = nanoseconds(CLOCK_MONOTONIC);
    for (; due <= now && taken < returned; due += interval) send_request(due);
    long limit = due - nanoseconds(CLOCK_MONOTONIC);
    receive_replies(taken == returned ? -1 : limit > 0 ? limit : 0);
  }
  drain();
}

static void run(long duration, int rate) {
  if (rate) run_open(duration, SECOND / rate);
  else run_closed(duration);
}

int main(int argc, char **argv) {
  for (size_t i = 0; argc == 9 && i < sizeof PROTOCOLS / sizeof *PROTOCOLS; i++)
    if (!strcmp(argv[1], PROTOCOLS[i].name)) protocol = &PROTOCOLS[i];
  if (!protocol)
    errx(2, "usage: load PROTOCOL PORT|PATH SERVER_PIDS SECONDS CONNECTIONS WARM_UP RATE LIFETIME");
  long duration = atof(argv[4]) * SECOND;
  int warm_up = atoi(argv[6]), rate = atoi(argv[7]);
  target = argv[2], count = atoi(argv[5]), lifetime = atoi(argv[8]);
  allow_many_files();
  // The default slack of 50 µs would count as the server's latency.
  CHECK(prctl(PR_SET_TIMERSLACK, 1) == 0);

  set = epoll_create1(0);
  CHECK((connections = calloc(count, sizeof *connections)) != NULL);
  CHECK((queue = calloc(count, sizeof *queue)) != NULL);
  while (returned < count) {
    open_connection(queue[returned] = &connections[returned]);
    returned++;
  }
  for (int i = 0; i < warm_up; i++) {
    for (long now = nanoseconds(CLOCK_MONOTONIC); taken < returned;) send_request(now);
    drain();
  }
  run(duration / 10, rate);

  memset(&times, 0, sizeof times);
  long cpu = -cpu_nanoseconds(argv[3]), start = nanoseconds(CLOCK_MONOTONIC);
  run(duration, rate);
  long elapsed = nanoseconds(CLOCK_MONOTONIC) - start;
  report(&times, times.total, elapsed, cpu + cpu_nanoseconds(argv[3]));
  for (int i = 0; i < count; i++) CHECK(close(connections[i].fd) == 0);
}
