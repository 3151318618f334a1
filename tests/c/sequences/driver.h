/* Runs sequences in child processes, so that a failure can be shrunk and reported. */
#pragma once

#include "sequence.h"

/* Runs the sequences of `count` seeds and prints a summary. Fails at the first difference, after
 * printing its shrunk form, or if too little took the expected path. */
void run_seeds(uint64_t first, uint64_t count);

/* Fails if the sequence does. */
void run_sequence(const struct sequence *sequence);

/* Returns false, and changes nothing, if the sequence does not fail. */
bool shrink_failure(struct sequence *sequence, int64_t deadline_ms);
