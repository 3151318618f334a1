// A CPU-bound job. Prints how many million steps it made in a second of wall clock.
//
//   job SECONDS
#include "common.h"

int main(int argc, char **argv) {
  if (argc != 2) errx(2, "usage: job SECONDS");
  long start = nanoseconds(CLOCK_MONOTONIC), duration = atof(argv[1]) * SECOND;
  long elapsed, millions = 0;
  unsigned long state = 1;
  do {
    for (int i = 0; i < 1000000; i++) state = state * 6364136223846793005 + (state >> 33) + 1;
    millions++;
  } while ((elapsed = nanoseconds(CLOCK_MONOTONIC) - start) < duration);
  printf("rate %f\nstate %lu\n", (double)millions * SECOND / elapsed, state);
}
