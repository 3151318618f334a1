// An echo server with one thread, which waits for all its clients in repoll_wait().
//
//   cc -Iinclude examples/repoll_server.c -Ltarget/release -lrsrs -o repoll_server
//   LD_LIBRARY_PATH=target/release ./repoll_server 127.0.0.1 7471
#define _POSIX_C_SOURCE 200809L
#include "client_state.h"
#include "listen_on.h"

enum { MOST_EVENTS = 64 };

static void watch(int set, int operation, struct client *client) {
  struct epoll_event event = {has_unsent(client) ? EPOLLOUT : EPOLLIN, {.ptr = client}};
  if (repoll_ctl(set, operation, client->socket, &event) < 0) err(1, "repoll_ctl");
}

static void on_ready(int set, struct client *client) {
  bool had_unsent = has_unsent(client);
  if (!serve(client))
    drop_client(client); // Closing a socket takes it out of the set.
  else if (has_unsent(client) != had_unsent)
    watch(set, EPOLL_CTL_MOD, client);
}

int main(int argc, char **argv) {
  if (argc != 3) errx(2, "usage: repoll_server ADDRESS PORT");
  int listener = listen_on(argv[1], argv[2], SOCK_NONBLOCK), set = repoll_create(EPOLL_CLOEXEC);
  if (set < 0) err(1, "repoll_create");
  struct epoll_event callers = {EPOLLIN, {.ptr = NULL}};
  if (repoll_ctl(set, EPOLL_CTL_ADD, listener, &callers) < 0) err(1, "repoll_ctl");

  for (;;) {
    struct epoll_event events[MOST_EVENTS];
    int count = repoll_wait(set, events, MOST_EVENTS, -1);
    if (count < 0 && errno != EINTR) err(1, "repoll_wait");
    for (int i = 0; i < count; i++) {
      struct client *client = events[i].data.ptr;
      if (client)
        on_ready(set, client);
      else if ((client = accept_client(listener)))
        watch(set, EPOLL_CTL_ADD, client);
    }
  }
}
