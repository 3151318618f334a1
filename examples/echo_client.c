// Checks the echo of many messages, then prints the path that carried them.
//
//   cc -Iinclude examples/echo_client.c -Ltarget/release -lrsrs -o echo_client
//   LD_LIBRARY_PATH=target/release ./echo_client 127.0.0.1 7471
#define _POSIX_C_SOURCE 200809L
#include <err.h>
#include <netdb.h>
#include <rsrs.h>
#include <stdio.h>
#include <string.h>

enum { MESSAGES = 5000, SIZE = 64 };

static int connect_to(const char *host, const char *port) {
  struct addrinfo hints = {.ai_socktype = SOCK_STREAM}, *address;
  int error = getaddrinfo(host, port, &hints, &address);
  if (error) errx(1, "%s:%s: %s", host, port, gai_strerror(error));

  int connection = rsocket(address->ai_family, SOCK_STREAM, 0);
  if (connection < 0) err(1, "rsocket");
  if (rconnect(connection, address->ai_addr, address->ai_addrlen) < 0) err(1, "rconnect");
  freeaddrinfo(address);
  return connection;
}

static const char *path_of(int connection) {
  struct rsrs_socket_info info;
  if (rsrs_socket_info(connection, &info, sizeof info) < 0) err(1, "rsrs_socket_info");
  switch (info.path) {
    case RSRS_PATH_RDMA: return "RDMA";
    case RSRS_PATH_SHM: return "shared memory";
    default: return "kernel TCP";
  }
}

int main(int argc, char **argv) {
  if (argc != 3) errx(2, "usage: echo_client ADDRESS PORT");
  int connection = connect_to(argv[1], argv[2]);
  for (int number = 0; number < MESSAGES; number++) {
    char message[SIZE] = {0}, reply[SIZE];
    snprintf(message, SIZE, "message %d", number);
    if (rsend(connection, message, SIZE, MSG_NOSIGNAL) != SIZE) err(1, "rsend");
    ssize_t size = rrecv(connection, reply, SIZE, MSG_WAITALL);
    if (size < 0) err(1, "rrecv");
    if (size != SIZE || memcmp(message, reply, SIZE)) errx(1, "wrong echo of %s", message);
  }
  printf("%d messages echoed over %s\n", MESSAGES, path_of(connection));
  if (rclose(connection) < 0) err(1, "rclose");
  return 0;
}
