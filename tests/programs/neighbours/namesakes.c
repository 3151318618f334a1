// A library with functions of its own that have the names of r* calls. MARK tells its copies apart.
#include <stdarg.h>

double rsend(double factor, ...) {
  va_list rest;
  va_start(rest, factor);
  double sum = 0;
  for (int i = 0; i < 10; i++) sum += va_arg(rest, int);
  va_end(rest);
  return factor * sum + MARK;
}

int rpoll(void) { return MARK; }

int mark(void) { return rsend(0.5, 1, 2, 3, 4, 5, 6, 7, 8, 9, 11) == 28 + MARK ? rpoll() : -1; }
