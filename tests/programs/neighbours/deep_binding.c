// Built with PLUGIN, it reads and chains the handlers of the program, which loads it with RTLD_DEEPBIND.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <string.h>

#include "../pair.h"

static struct sigaction previous;

#ifdef PLUGIN
int plugin_runs;

static void chain(int signal) {
  plugin_runs++;
  previous.sa_handler(signal);
}

__attribute__((constructor)) static void start(void) {
  CHECK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = chain}, &previous) == 0);
}

void check_handlers(void (*first)(int), void (*last)(int)) {
  CHECK(previous.sa_handler == first && !(previous.sa_flags & SA_SIGINFO));
  CHECK(signal(SIGUSR1, chain) == last && signal(SIGUSR1, last) == chain);
}
#else
static int first_runs, last_runs;

static void first(int signal) { first_runs += signal == SIGUSR1; }

static void last(int signal) {
  CHECK(++last_runs < 10);
  previous.sa_handler(signal);
}

int main(int count, char **arguments) {
  int ends[2], connects_first = count > 1 && strcmp(arguments[1], "before") == 0;
  CHECK(signal(SIGUSR1, first) == SIG_DFL);
  if (connects_first) open_pair(socket, &LIBC, ends);
  void *plugin = dlopen("./plugin.so", RTLD_NOW | RTLD_DEEPBIND);
  CHECK(plugin);
  if (!connects_first) open_pair(socket, &LIBC, ends);
  exchange(&LIBC, ends);
  CHECK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = last}, &previous) == 0);
  ((void (*)(void (*)(int), void (*)(int)))dlsym(plugin, "check_handlers"))(first, last);
  CHECK(raise(SIGUSR1) == 0);
  CHECK(first_runs == 1 && last_runs == 1 && *(int *)dlsym(plugin, "plugin_runs") == 1);
  close_pair(&LIBC, ends);
}
#endif
