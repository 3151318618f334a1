// Sends back whatever it receives, to one client after another.
//
//   cc -Iinclude examples/echo_server.c -Ltarget/release -lrsrs -o echo_server
//   LD_LIBRARY_PATH=target/release ./echo_server 127.0.0.1 7471
#define _POSIX_C_SOURCE 200809L
#include "listen_on.h"

// Returns 0 when the client has finished, or -1.
static int echo(int connection) {
  char buffer[65536];
  ssize_t size;
  while ((size = rrecv(connection, buffer, sizeof buffer, 0)) > 0) {
    // Even a blocking send can return early, as when the process is stopped.
    for (ssize_t done = 0, sent; done < size; done += sent) {
      sent = rsend(connection, buffer + done, (size_t)(size - done), MSG_NOSIGNAL);
      if (sent < 0) return -1;
    }
  }
  return (int)size;
}

int main(int argc, char **argv) {
  if (argc != 3) errx(2, "usage: echo_server ADDRESS PORT");
  int listener = listen_on(argv[1], argv[2], 0);
  for (;;) {
    int connection = raccept(listener, NULL, NULL);
    if (connection < 0 && errno == ECONNABORTED) continue;
    if (connection < 0) err(1, "raccept");
    if (echo(connection) < 0) warn("lost a client");
    rclose(connection);
  }
}
