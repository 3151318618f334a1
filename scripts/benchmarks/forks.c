// Times fork in a process with many connections to an echo server. The child exits at once.
//
//   forks PORT CONNECTIONS FORKS WARM_UP     WARM_UP requests on each; 0 leaves them idle
//
// The latency lasts until fork has returned in both processes. The rate and the CPU time also
// cover the child's exit.
#include "common.h"

#include <sys/mman.h>
#include <sys/wait.h>

int main(int argc, char **argv) {
  if (argc != 5) errx(2, "usage: forks PORT CONNECTIONS FORKS WARM_UP");
  allow_many_files();
  int count = atoi(argv[2]), forks = atoi(argv[3]), warm_up = atoi(argv[4]);
  int *fds = calloc(count, sizeof(int));
  long *in_child = mmap(NULL, sizeof(long), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANON, -1, 0);
  CHECK(fds != NULL && in_child != MAP_FAILED);
  for (int i = 0; i < count; i++) fds[i] = connect_to(atoi(argv[1]));
  // The server has accepted all connections once it answers on the last.
  echo_round(fds + count - 1, 1, 0);
  for (int i = 0; i < count; i++)
    for (int j = 0; j < warm_up; j++) echo_round(fds + i, 1, j);

  static struct histogram times;
  long elapsed = 0, cpu = 0;
  for (int i = 0; i < forks; i++) {
    // Each fork finds the connections in use, and not as the last one left them.
    if (warm_up) echo_round(fds, count, i);
    cpu -= nanoseconds(CLOCK_PROCESS_CPUTIME_ID);
    long start = nanoseconds(CLOCK_MONOTONIC);
    pid_t child = fork();
    long returned = nanoseconds(CLOCK_MONOTONIC);
    if (child == 0) {
      *in_child = returned;
      _exit(0);
    }
    int status;
    struct rusage usage;
    CHECK(child > 0 && wait4(child, &status, 0, &usage) == child && status == 0);
    elapsed += nanoseconds(CLOCK_MONOTONIC) - start;
    cpu += nanoseconds(CLOCK_PROCESS_CPUTIME_ID);
    cpu += (usage.ru_utime.tv_sec + usage.ru_stime.tv_sec) * SECOND;
    cpu += (usage.ru_utime.tv_usec + usage.ru_stime.tv_usec) * 1000;
    record(&times, (returned > *in_child ? returned : *in_child) - start);
  }
  report(&times, forks, elapsed, cpu);
  for (int i = 0; i < count; i++) CHECK(close(fds[i]) == 0);
}
