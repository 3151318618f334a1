// Sends back whatever it receives, to one client after another.
//
//   cc -Iinclude examples/echo_server.c -Ltarget/release -lrsrs -o echo_server
//   LD_LIBRARY_PATH=target/release ./echo_server 127.0.0.1 7471
#define _POSIX_C_SOURCE 200809L
#include <err.h>
#include <netdb.h>
#include <rsrs.h>

static int listen_on(const char *host, const char *port) {
  struct addrinfo hints = {.ai_socktype = SOCK_STREAM}, *address;
  int error = getaddrinfo(host, port, &hints, &address);
  if (error) errx(1, "%s:%s: %s", host, port, gai_strerror(error));

  int listener = rsocket(address->ai_family, SOCK_STREAM, 0), on = 1;
  if (listener < 0) err(1, "rsocket");
  if (rsetsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) < 0) err(1, "rsetsockopt");
  if (rbind(listener, address->ai_addr, address->ai_addrlen) < 0) err(1, "rbind");
  if (rlisten(listener, 16) < 0) err(1, "rlisten");
  freeaddrinfo(address);
  return listener;
}

// Returns 0 when the client has finished, or -1.
static int echo(int connection) {
  char buffer[65536];
  ssize_t size;
  while ((size = rrecv(connection, buffer, sizeof buffer, 0)) > 0) {
    if (rsend(connection, buffer, (size_t)size, MSG_NOSIGNAL) != size) return -1;
  }
  return (int)size;
}

int main(int argc, char **argv) {
  if (argc != 3) errx(2, "usage: echo_server ADDRESS PORT");
  int listener = listen_on(argv[1], argv[2]);
  for (;;) {
    int connection = raccept(listener, NULL, NULL);
    if (connection < 0) err(1, "raccept");
    if (echo(connection) < 0) warn("lost a client");
    rclose(connection);
  }
}
