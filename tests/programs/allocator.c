// An allocator that registers its fork handlers at its first use, as jemalloc does.
#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/stat.h>

void *__libc_malloc(size_t size);

// The library's own handler ends its service thread.
static void lock_for_fork(void) {
  struct stat tasks;
  if (stat("/proc/self/task", &tasks) == 0)
    fprintf(stderr, "the allocator is locked with threads=%d\n", (int)tasks.st_nlink - 2);
}

void *malloc(size_t size) {
  static int is_started;
  if (!is_started) {
    is_started = 1;
    pthread_atfork(lock_for_fork, NULL, NULL);
  }
  return __libc_malloc(size);
}

size_t malloc_usable_size(void *block) { return block != NULL; }

#ifdef STARTS_EARLY
__attribute__((constructor)) static void start(void) {
  void *volatile block = malloc(1);
  (void)block;
}
#endif
