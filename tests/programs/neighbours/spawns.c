// Starts programs in old and new ways. Built with NEWER_LIBC, it is the part of glibc 2.39 that this needs.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/wait.h>
#include <wordexp.h>

#include "../pair.h"

typedef int spawner(pid_t *, const char *, const posix_spawn_file_actions_t *, const posix_spawnattr_t *, char *const[],
                    char *const[]);
spawner pidfd_spawn;

#ifdef NEWER_LIBC
int pidfd_spawn(pid_t *child, const char *path, const posix_spawn_file_actions_t *actions,
                const posix_spawnattr_t *attributes, char *const arguments[], char *const environment[]) {
  return ((spawner *)dlsym(RTLD_NEXT, "posix_spawn"))(child, path, actions, attributes, arguments, environment);
}
#else
static void await_success(pid_t child) {
  int status;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
}

// Leaves a line unread on a busy connection, and gives the command that checks it.
static char *command_that_reads(void) {
  static char command[100];
  int ends[2];
  open_pair(socket, &LIBC, ends);
  exchange(&LIBC, ends);
  CHECK(write(ends[0], "unread\n", 7) == 7);
  sprintf(command, "$(read -r line <&%d && test $line = unread && echo true || echo false)", ends[1]);
  return command;
}

int main(void) {
  pid_t child;
  wordexp_t words;
  CHECK(pidfd_spawn(&child, "/bin/sh", NULL, NULL, (char *[]){"sh", "-c", command_that_reads(), NULL}, NULL) == 0);
  await_success(child);
  CHECK(wordexp(command_that_reads(), &words, 0) == 0 && words.we_wordv[0][0] == 't');

  // Only the first version gives a file without `#!` to the shell.
  CHECK(posix_spawn(&child, "./script", NULL, NULL, (char *[]){"script", NULL}, NULL) == ENOEXEC);
#ifdef __x86_64__
  spawner old_spawn;
  __asm__(".symver old_spawn, posix_spawn@GLIBC_2.2.5");
  CHECK(old_spawn(&child, "./script", NULL, NULL, (char *[]){"script", NULL}, NULL) == 0);
  await_success(child);
#endif
}
#endif
