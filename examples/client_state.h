// One client of an echo server that never blocks, for the rpoll and repoll examples.
#ifndef CLIENT_STATE_H
#define CLIENT_STATE_H

#include <err.h>
#include <fcntl.h>
#include <rsrs.h>
#include <stdbool.h>
#include <stdlib.h>

struct client {
  int socket;
  size_t received, sent;
  char buffer[65536];
};

// Returns NULL if nobody is waiting, as when another thread was quicker.
static inline struct client *accept_client(int listener) {
  int connection = raccept(listener, NULL, NULL);
  if (connection < 0) {
    if (errno == EAGAIN || errno == ECONNABORTED) return NULL;
    if (errno != EMFILE && errno != ENFILE) err(1, "raccept");
    // The caller stays in the backlog until a client leaves. The listener stays ready meanwhile,
    // so without this pause the server would spin.
    rpoll(NULL, 0, 10);
    return NULL;
  }
  if (rfcntl(connection, F_SETFL, O_NONBLOCK) < 0) err(1, "rfcntl");
  struct client *client = calloc(1, sizeof *client);
  if (!client) err(1, "calloc");
  client->socket = connection;
  return client;
}

// Such a client waits for room. It is not read meanwhile, which holds back one that does not read.
static inline bool has_unsent(const struct client *client) {
  return client->sent < client->received;
}

// Moves what can move without blocking. Returns false when the client is finished.
static inline bool serve(struct client *client) {
  if (!has_unsent(client)) {
    ssize_t size = rrecv(client->socket, client->buffer, sizeof client->buffer, 0);
    if (size <= 0) return size < 0 && errno == EAGAIN;
    client->received = (size_t)size;
    client->sent = 0;
  }
  size_t unsent = client->received - client->sent;
  ssize_t size = rsend(client->socket, client->buffer + client->sent, unsent, MSG_NOSIGNAL);
  if (size < 0) return errno == EAGAIN;
  client->sent += (size_t)size;
  return true;
}

static inline void drop_client(struct client *client) {
  rclose(client->socket);
  free(client);
}

#endif
