/* Runs a function of this program in a fresh process. The program is executed anew, so threads, CUDA and
 * globals do not carry over, main does not run, and a pointer in the argument means nothing. */
#pragma once

#include "tests/support/process.h"

struct child {
    pid_t pid;
    struct process *process;
    int socket;
};

/* The child's status is 0 if it returns, and 1 if a check fails. It must not use cmocka. */
typedef void child_body(struct child *parent, const void *argument);

struct child *child_start(child_body *body, const void *argument, size_t size,
                          const char *const *environment);
/* Waits for its end, and fails unless the status is 0. */
void child_finish(struct child *child);

/* In either direction. A parent waits PATIENCE_MS; a child waits for good, and exits if its parent hangs up.
 */
void child_send(struct child *other, const void *bytes, size_t size);
void child_receive(struct child *other, void *bytes, size_t size);
void child_tell(struct child *other, uint64_t value);
uint64_t child_hear(struct child *other);
