// An echo server with several threads. Each waits in rpoll() for the one listener and its own clients.
//
//   cc -pthread -Iinclude examples/rpoll_server.c -Ltarget/release -lrsrs -o rpoll_server
//   LD_LIBRARY_PATH=target/release ./rpoll_server 127.0.0.1 7471
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>

#include "client_state.h"
#include "listen_on.h"

enum { THREADS = 4, MOST_CLIENTS = 128 };

static void *work(void *argument) {
  int listener = *(int *)argument;
  struct client *clients[MOST_CLIENTS];
  struct pollfd entries[MOST_CLIENTS + 1];
  nfds_t count = 0;
  for (;;) {
    for (nfds_t i = 0; i < count; i++)
      entries[i] = (struct pollfd){clients[i]->socket, has_unsent(clients[i]) ? POLLOUT : POLLIN, 0};
    // A negative descriptor is ignored, so a full thread leaves new clients to the others.
    entries[count] = (struct pollfd){count < MOST_CLIENTS ? listener : -1, POLLIN, 0};
    if (rpoll(entries, count + 1, -1) < 0) {
      if (errno == EINTR) continue;
      err(1, "rpoll");
    }

    bool has_caller = entries[count].revents;
    // Backwards, because the last client takes the place of one that leaves.
    for (nfds_t i = count; i-- > 0;) {
      if (!entries[i].revents || serve(clients[i])) continue;
      drop_client(clients[i]);
      clients[i] = clients[--count];
    }
    if (has_caller && (clients[count] = accept_client(listener))) count++;
  }
  return NULL;
}

int main(int argc, char **argv) {
  if (argc != 3) errx(2, "usage: rpoll_server ADDRESS PORT");
  int listener = listen_on(argv[1], argv[2], SOCK_NONBLOCK);
  for (int i = 1; i < THREADS; i++) {
    pthread_t thread;
    if ((errno = pthread_create(&thread, NULL, work, &listener))) err(1, "pthread_create");
  }
  work(&listener);
}
