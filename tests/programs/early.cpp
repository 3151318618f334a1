// A shared library whose static object uses sockets before a preloaded library has started,
// and again while the program exits.
#include <cstdio>

#include "pair.h"

namespace {

struct Connection {
  int ends[2];

  Connection() {
    open_pair(socket, &LIBC, ends);
    exchange(&LIBC, ends);
  }

  ~Connection() {
    exchange(&LIBC, ends);
    close_pair(&LIBC, ends);
    std::puts("verified");
  }
} early;

}  // namespace

// The program's own main is in the library too, so that the test needs one source file.
int main() {
  exchange(&LIBC, early.ends);
  Connection late;
}
