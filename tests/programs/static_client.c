// Checks an echo server with plain libc calls: static_client client ADDRESS PORT.
#include <stdio.h>
#include <stdlib.h>

#include "pair.h"

int main(int argc, char **argv) {
  CHECK(argc == 4);
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(atoi(argv[3]))};
  CHECK(inet_pton(AF_INET, argv[2], &address.sin_addr) == 1);
  int server = socket(AF_INET, SOCK_STREAM, 0);
  CHECK(connect(server, (struct sockaddr *)&address, sizeof address) == 0);
  exchange(&LIBC, (int[]){server, server});
  puts("verified");
}
