// Forks with a busy connection, and with a fork handler of its own that uses it.
#include <pthread.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "pair.h"

static int ends[2];

static void use_connection(void) {
  struct stat tasks;
  exchange(&LIBC, ends);
  CHECK(stat("/proc/self/task", &tasks) == 0 && tasks.st_nlink - 2 == 2);
}

int main(void) {
  open_pair(socket, &LIBC, ends);
  CHECK(pthread_atfork(use_connection, NULL, NULL) == 0);
  if (fork() == 0) _exit(0);
  CHECK(wait(NULL) > 0);
  return 0;
}
