/* Mixed traffic between long-lived processes, whose use of memory and descriptors must stay flat. */
#pragma once

#include <stdatomic.h>

#include "support/support.h"

enum { LARGEST_MESSAGE = 48 * 1024, MOST_CONNECTIONS = 12 };

/* servers.c */
struct server {
    pid_t pid;
    struct address address;
    /* Connections that it has closed. */
    atomic_long *closed;
};

/* Both echo. One runs an event loop and forks now and then, the other has a thread for each client. */
struct server start_event_server(void);
struct server start_threaded_server(void);
/* Between these two calls the event server reads from no connection. */
void pause_event_server(void);
void fork_and_resume_event_server(void);

/* usage.c */
struct usage {
    long descriptors, mappings, virtual_kib, resident_kib;
};

struct usage usage_of(pid_t process);
void check_flat(const char *name, struct usage early, struct usage late);
/* Processor time of the process and the children that it has reaped. */
int64_t processor_us(pid_t process);
