// 64-byte requests over loopback, for what the usual load generators cannot do: sleep between
// requests, keep connections idle, and measure CPU time without start-up. Plain libc calls only.
//
//   echo server PORT
//   echo client PORT SERVER_PID SECONDS BUSY IDLE RATE     RATE 0 is as fast as possible
#include "common.h"

// The warm-up is long enough for each busy connection to count as busy.
enum { WARM_UP_ROUNDS = 300 };

struct load {
  int busy, *fds;
  long interval;
  struct histogram times;
};

static void serve(int port) {
  int listener = listen_on(port), set = epoll_create1(0);
  watch(set, listener, listener);
  for (;;) {
    struct epoll_event events[EVENTS];
    int ready = epoll_wait(set, events, EVENTS, -1);
    CHECK(ready > 0);
    for (int i = 0; i < ready; i++) {
      int fd = events[i].data.fd;
      if (fd == listener) {
        fd = accept(listener, NULL, NULL);
        watch(set, fd, fd);
      } else {
        echo_once(fd);
      }
    }
  }
}

// Returns the time taken.
static long run_for(struct load *load, long duration) {
  memset(&load->times, 0, sizeof load->times);
  long start = nanoseconds(CLOCK_MONOTONIC), now = start;
  while (now - start < duration) {
    if (load->interval) {
      long due = start + (load->times.total + 1) * load->interval;
      struct timespec time = {due / SECOND, due % SECOND};
      clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &time, NULL);
      now = nanoseconds(CLOCK_MONOTONIC);
    }
    long sent_at = now;
    echo_round(load->fds, load->busy, sent_at);
    now = nanoseconds(CLOCK_MONOTONIC);
    record(&load->times, now - sent_at);
  }
  return now - start;
}

static void measure(struct load *load, char *server, long duration) {
  for (int i = 0; i < WARM_UP_ROUNDS; i++) echo_round(load->fds, load->busy, i);
  run_for(load, duration / 10);
  puts("measuring");
  fflush(stdout);

  long cpu = -cpu_nanoseconds(server);
  long elapsed = run_for(load, duration);
  cpu += cpu_nanoseconds(server);
  report(&load->times, (double)load->times.total * load->busy, elapsed, cpu);
}

static void run_client(int port, char **arguments) {
  int busy = atoi(arguments[2]), total = busy + atoi(arguments[3]), rate = atoi(arguments[4]);
  struct load load = {.busy = busy, .interval = rate ? SECOND / rate : 0};
  CHECK((load.fds = calloc(total, sizeof(int))) != NULL);
  // The busy ones connect last, so that the server has accepted all others before they get a reply.
  for (int i = total - 1; i >= 0; i--) load.fds[i] = connect_to(port);
  measure(&load, arguments[0], atof(arguments[1]) * SECOND);
  for (int i = 0; i < total; i++) CHECK(close(load.fds[i]) == 0);
}

int main(int argc, char **argv) {
  int is_server = argc == 3 && !strcmp(argv[1], "server");
  if (!is_server && (argc != 8 || strcmp(argv[1], "client")))
    errx(2, "usage: echo server PORT | echo client PORT SERVER_PID SECONDS BUSY IDLE RATE");
  allow_many_files();
  if (is_server) serve(atoi(argv[2]));
  run_client(atoi(argv[2]), argv + 3);
}
