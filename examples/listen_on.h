// The listening socket of the example servers.
#ifndef LISTEN_ON_H
#define LISTEN_ON_H

#include <err.h>
#include <netdb.h>
#include <rsrs.h>

// `flags` is 0 or SOCK_NONBLOCK.
static inline int listen_on(const char *host, const char *port, int flags) {
  struct addrinfo hints = {.ai_socktype = SOCK_STREAM}, *address;
  int error = getaddrinfo(host, port, &hints, &address);
  if (error) errx(1, "%s:%s: %s", host, port, gai_strerror(error));

  int listener = rsocket(address->ai_family, SOCK_STREAM | flags, 0), on = 1;
  if (listener < 0) err(1, "rsocket");
  if (rsetsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) < 0) err(1, "rsetsockopt");
  if (rbind(listener, address->ai_addr, address->ai_addrlen) < 0) err(1, "rbind");
  if (rlisten(listener, SOMAXCONN) < 0) err(1, "rlisten");
  freeaddrinfo(address);
  return listener;
}

#endif
