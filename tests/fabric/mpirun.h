/* Debian's Open MPI on the provider, with no other way to carry its messages. */
#pragma once

#include "tests/support/support.h"

/* What a program needs in its environment to find the provider and the daemon. */
const char *const *provider_environment(const struct daemon *daemon);
/* Starts the command in the folder as `each` ranks on each of two daemons. */
struct process *mpirun_start(struct daemon *const daemons[2], unsigned each, const char *folder,
                             const char *const *command);
/* Fails unless the job succeeds, and returns what it printed. */
const char *mpirun_finish(struct process *job);
/* NetPIPE's integrity check, which is for two ranks, on messages up to that size. Every size must pass. */
struct process *netpipe_start(struct daemon *const daemons[2], size_t bytes, unsigned repeats);
void netpipe_finish(struct process *job);
/* A series ends early once a message takes a second, but its first size always runs. */
void netpipe_run_one_size(struct daemon *const daemons[2], size_t bytes);
/* Skips the case unless the program is in PATH. */
void need_program(const char *program);
unsigned occurrences(const char *text, const char *word);
