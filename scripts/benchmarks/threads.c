// 64-byte echoes with a thread for each connection at both ends, in blocking calls.
//
//   threads server PORT
//   threads client PORT SERVER_PID SECONDS CONNECTIONS WARM_UP     WARM_UP requests on each
#include "common.h"

#include <pthread.h>

struct client {
  int fd;
  struct histogram times;
};

static pthread_barrier_t barrier;
static long deadline;
static int warm_up;

static void start_thread(void *(*function)(void *), void *argument) {
  pthread_attr_t attributes;
  pthread_t thread;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, 256 << 10);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  if (pthread_create(&thread, &attributes, function, argument)) errx(1, "cannot start a thread");
  pthread_attr_destroy(&attributes);
}

static void *answer(void *fd) {
  while (echo_once((long)fd)) continue;
  return NULL;
}

static void serve(int port) {
  for (int listener = listen_on(port);;) {
    long fd = accept(listener, NULL, NULL);
    CHECK(fd >= 0);
    start_thread(answer, (void *)fd);
  }
}

static void *ask(void *argument) {
  struct client *client = argument;
  for (int i = 0; i < warm_up; i++) echo_round(&client->fd, 1, i);
  pthread_barrier_wait(&barrier);  // All are warm.
  pthread_barrier_wait(&barrier);  // The deadline is set.
  for (long now = nanoseconds(CLOCK_MONOTONIC); now < deadline;) {
    long sent_at = now;
    echo_round(&client->fd, 1, sent_at);
    now = nanoseconds(CLOCK_MONOTONIC);
    record(&client->times, now - sent_at);
  }
  pthread_barrier_wait(&barrier);
  return NULL;
}

static void run_clients(int port, char *server, long duration, int count) {
  struct client *clients = calloc(count, sizeof *clients);
  CHECK(clients != NULL);
  pthread_barrier_init(&barrier, NULL, count + 1);
  for (int i = 0; i < count; i++) clients[i].fd = connect_to(port);
  for (int i = 0; i < count; i++) start_thread(ask, &clients[i]);
  pthread_barrier_wait(&barrier);

  long cpu = -cpu_nanoseconds(server), start = nanoseconds(CLOCK_MONOTONIC);
  deadline = start + duration;
  pthread_barrier_wait(&barrier);
  pthread_barrier_wait(&barrier);
  long elapsed = nanoseconds(CLOCK_MONOTONIC) - start;
  cpu += cpu_nanoseconds(server);

  static struct histogram all;
  for (int i = 0; i < count; i++) {
    all.total += clients[i].times.total;
    for (int j = 0; j < BUCKETS; j++) all.counts[j] += clients[i].times.counts[j];
    CHECK(close(clients[i].fd) == 0);
  }
  report(&all, all.total, elapsed, cpu);
}

int main(int argc, char **argv) {
  int is_server = argc == 3 && !strcmp(argv[1], "server");
  if (!is_server && (argc != 7 || strcmp(argv[1], "client")))
    errx(2, "usage: threads server PORT | threads client PORT SERVER_PID SECONDS COUNT WARM_UP");
  allow_many_files();
  if (is_server) serve(atoi(argv[2]));
  warm_up = atoi(argv[6]);
  run_clients(atoi(argv[2]), argv[3], atof(argv[4]) * SECOND, atoi(argv[5]));
}
