// A library that hooks read, and lets a second coroutine run while there is nothing to read. That one echoes.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <setjmp.h>
#include <ucontext.h>

#include "../pair.h"

static jmp_buf places[2];
static int running, ends[2], is_switching;

ssize_t read(int fd, void *buffer, size_t length) {
  while (is_switching && poll(&(struct pollfd){fd, POLLIN, 0}, 1, 0) == 0)
    if (_setjmp(places[running]) == 0) _longjmp(places[running = !running], 1);
  return ((ssize_t(*)(int, void *, size_t))dlsym(RTLD_NEXT, "read"))(fd, buffer, length);
}

static void echo(void) {
  if (_setjmp(places[1]) == 0) _longjmp(places[0], 1);
  for (char byte;;) CHECK(read(ends[1], &byte, 1) == 1 && write(ends[1], &byte, 1) == 1);
}

__attribute__((destructor)) static void play(void) {
  static char stack[1 << 18];
  static ucontext_t start;
  open_pair(socket, &LIBC, ends);
  getcontext(&start);
  start.uc_stack = (stack_t){stack, 0, sizeof stack};
  makecontext(&start, echo, 0);
  if (_setjmp(places[0]) == 0) setcontext(&start);
  is_switching = 1;
  for (int round = 0; round < 1000; round++) {
    char byte = (char)round;
    CHECK(write(ends[0], &byte, 1) == 1 && read(ends[0], &byte, 1) == 1 && byte == (char)round);
  }
}
