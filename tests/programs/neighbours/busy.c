// Makes a connection busy in each of four threads, lets a poll time out, and prints the path.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <rsrs.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/wait.h>

#include "../pair.h"

#ifdef OWN_OPTIONS
const char *__asan_default_options(void) { return "detect_leaks=1"; }
#endif

static void *talk(void *result) {
  int ends[2], set = epoll_create1(0);
  int (*ask)(int, void *, size_t) = dlsym(RTLD_DEFAULT, "rsrs_socket_info");
  open_pair(socket, &LIBC, ends);
  exchange(&LIBC, ends);
  CHECK(poll(&(struct pollfd){ends[0], POLLIN, 0}, 1, 100) == 0);
  CHECK(!ask || ask(ends[0], result, sizeof(struct rsrs_socket_info)) == 0);
  close_pair(&LIBC, ends);
  CHECK(close(set) == 0);
  return NULL;
}

int main(void) {
  pthread_t threads[4];
  static struct rsrs_socket_info results[4];
  for (int i = 0; i < 4; i++) CHECK(pthread_create(&threads[i], NULL, talk, &results[i]) == 0);
  for (int i = 0; i < 4; i++) CHECK(pthread_join(threads[i], NULL) == 0);
  puts(results[0].shm_sent ? "shm" : results[0].reason);
}
