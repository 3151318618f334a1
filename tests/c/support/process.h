/* Children, threads and the clock. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

int64_t now_us(void);
int64_t now_ms(void);

/* Zeroed memory that stays shared across a fork. */
void *shared_memory(size_t size);

/* The running program's file, to start its roles with. */
const char *own_program(void);

/* Reaps the child, which must have exited with 0, or been ended by this signal. */
void await_success(pid_t child);
void await_killed(pid_t child, int signal);

/* Forks a child that ends at once, which takes every connection off RDMA. */
void fork_briefly(void);

/* Waits until a thread or process sleeps in the kernel. */
void await_asleep(pid_t thread);

/* Memory that is registered with RDMA devices. */
long pinned_kib(void);
