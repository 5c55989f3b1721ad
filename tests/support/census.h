/* What a process holds, to tell whether it leaks. */
#pragma once

#include "tests/support/daemon.h"

struct census {
    unsigned descriptors, sockets;
    unsigned shared_mappings;
    uint64_t private_bytes; /* resident */
};

#define CENSUS_ANY_MEMORY (UINT64_MAX / 2)

/* Counts those whose link in /proc begins with the text. */
unsigned descriptors_named(pid_t pid, const char *text);

/* Of this process, in bytes. */
size_t heap_in_use(void);

struct census census_take(pid_t pid);
/* Waits until it has stopped changing. */
struct census census_of_steady(pid_t pid);
/* The same, once it has no client, region, token or request. */
struct census census_of_idle_daemon(const struct daemon *daemon);
/* Waits until the process holds no more than before, but for so many bytes; fails with a list of what it
 * holds. Sanitizers keep freed memory, so under them memory is left to the leak checker. */
void census_await(pid_t pid, const struct census *before, uint64_t more_bytes);
