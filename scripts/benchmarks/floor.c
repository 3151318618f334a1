// The machine's limits for two processes that share memory, with no sockets and no library:
// the half round trip of one cache line, and the rate of a copy-in, copy-out ring.
//
//   floor CPU OTHER_CPU
#define _GNU_SOURCE
#include <err.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { ROUNDS = 1000000, RING = 1 << 20, CHUNK = 1 << 16, CHUNKS = 60000 };

struct shared {
  _Alignas(128) atomic_long ping;
  _Alignas(128) atomic_long pong;
  _Alignas(128) atomic_long head;
  _Alignas(128) atomic_long tail;
  _Alignas(4096) char ring[RING];
};

static char buffer[CHUNK];

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}

static void pin(const char *cpu) {
  cpu_set_t set;
  CPU_ZERO(&set);
  CPU_SET(atoi(cpu), &set);
  if (sched_setaffinity(0, sizeof set, &set) < 0) err(1, "CPU %s", cpu);
}

static void await(atomic_long *word, long least) {
  while (atomic_load_explicit(word, memory_order_acquire) < least) {}
}

static void publish(atomic_long *word, long value) {
  atomic_store_explicit(word, value, memory_order_release);
}

static void follow(struct shared *shared) {
  for (long i = 1; i <= ROUNDS; i++) {
    await(&shared->ping, i);
    publish(&shared->pong, i);
  }
  for (long i = 0; i < CHUNKS; i++) {
    await(&shared->head, i + 1);
    memcpy(buffer, shared->ring + i * CHUNK % RING, CHUNK);
    __asm__ volatile("" ::"r"(buffer) : "memory");  // Keeps the copy from being optimised away.
    publish(&shared->tail, i + 1);
  }
}

static void lead(struct shared *shared) {
  memset(buffer, 1, CHUNK);
  double start = now();
  for (long i = 1; i <= ROUNDS; i++) {
    publish(&shared->ping, i);
    await(&shared->pong, i);
  }
  printf("latency_us %.4f\n", (now() - start) / ROUNDS / 2 * 1e6);

  start = now();
  for (long i = 0; i < CHUNKS; i++) {
    await(&shared->tail, i + 1 - RING / CHUNK);
    memcpy(shared->ring + i * CHUNK % RING, buffer, CHUNK);
    publish(&shared->head, i + 1);
  }
  await(&shared->tail, CHUNKS);
  printf("gbit_per_s %.1f\n", 8.0 * CHUNK * CHUNKS / (now() - start) / 1e9);
}

int main(int argc, char **argv) {
  if (argc != 3) errx(2, "usage: floor CPU OTHER_CPU");
  struct shared *shared =
      mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (shared == MAP_FAILED) err(1, "mmap");
  pin(argv[2]);
  pid_t follower = fork();
  if (follower < 0) err(1, "fork");
  if (follower == 0) {
    follow(shared);
    return 0;
  }
  pin(argv[1]);
  lead(shared);
  wait(NULL);
}
