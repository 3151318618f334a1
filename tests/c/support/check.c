#include "check.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "case.h"

void (*check_failure_hook)(void);

void check_fail(const char *file, int line, const char *format, ...)
{
    const char *error = errno ? strerrorname_np(errno) : "0";
    char message[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    fprintf(stderr, "%s:%d: %s: %s (errno %s)\n", file, line, case_name(), message,
            error ? error : "unknown");

    void (*hook)(void) = check_failure_hook;
    check_failure_hook = NULL;
    if (hook)
        hook();
    /* Exit handlers could hang on whatever has just gone wrong. */
    _exit(EXIT_FAILURE);
}
