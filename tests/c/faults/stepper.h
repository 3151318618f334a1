/* Halts a scene's victim at a chosen step, by ptrace. Only its main thread is followed. */
#pragma once

#include "scene.h"

/* A step is the entry to a system call or the return from one, or else one instruction. */
enum grain { SYSTEM_CALLS, INSTRUCTIONS };

/* The victim brackets the part that is under test. Without the second call it lasts to the exit. */
void steps_begin(void);
void steps_end(struct actor *victim);

/* Leaves the victim halted after so many steps. False if the part has fewer: then the victim has
 * been let go, and has succeeded. */
bool halt_at(struct scene *scene, enum grain grain, unsigned steps);

struct call {
    long number, first_argument;
};

/* The system call that a halted victim is entering, or number -1. */
struct call entered_call(const struct scene *scene);

/* Has that call fail without being made. */
void fail_call(const struct scene *scene, int error);

/* Lets a halted victim go. */
void release(const struct scene *scene);

/* TEST_STEP_STRIDE thins the steps out on slow machines. */
unsigned step_stride(void);
