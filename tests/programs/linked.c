// A user of the rsocket API, in C or C++: linked rsocket|socket r|libc.
// The arguments choose the call that makes the sockets, and the calls that use them.
#ifndef HEADER
#define HEADER <rsrs.h>
#endif
#include HEADER

#include <stdio.h>
#include <string.h>

#include "pair.h"

static const struct calls R = {rbind,  rlisten, rgetsockname, rconnect, raccept,
                               rwrite, rpoll,   rrecv,        rclose};

static void check_no_direct_placement(int fd) {
  static char buffer[64];
  CHECK(riomap(fd, buffer, sizeof buffer, PROT_WRITE, 0, -1) == -1 && errno == ENOTSUP);
  CHECK(riounmap(fd, buffer, sizeof buffer) == -1 && errno == ENOTSUP);
  CHECK(riowrite(fd, buffer, sizeof buffer, 0, 0) == (size_t)-1 && errno == ENOTSUP);
}

int main(int argc, char **argv) {
  CHECK(argc == 3);
  int made_by_rsocket = !strcmp(argv[1], "rsocket"), ends[2];
  const struct calls *calls = strcmp(argv[2], "r") ? &LIBC : &R;
  open_pair(made_by_rsocket ? rsocket : socket, calls, ends);
  exchange(calls, ends);
  if (made_by_rsocket) check_no_direct_placement(ends[0]);
  close_pair(calls, ends);
  puts("verified");
  return 0;
}
