// An allocator that registers its fork handlers at its first use, as jemalloc does.
#include <malloc.h>
#include <pthread.h>
#include <stdio.h>

void *__libc_malloc(size_t size);

static void lock_for_fork(void) { fputs("the allocator is locked\n", stderr); }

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
