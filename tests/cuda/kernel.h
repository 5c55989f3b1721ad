/* Between the double and the kernels that are compiled for the host. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define KERNEL_PARAMETERS_MAX 16

struct dimensions {
    uint32_t x, y, z;
};

/* Addresses that a kernel may touch. */
struct window {
    uint64_t start, size;
    char *view;
    bool writable, on_host;
};

/* A block that runs, on one thread of the host. */
struct block {
    struct dimensions index, size, grid;
    uint32_t shuffle;         /* picks the order of its threads */
    struct window recent[2];  /* of the last load, and of the last store */
    struct dimensions thread; /* in a threaded kernel */
    struct launch *launch;
    void (*leave)(struct block *block); /* after a fault; it does not return */
};

struct host_kernel {
    const char *name;
    void (*run_block)(struct block *block, void *const *parameters);
    uint32_t threads_max;
    size_t parameter_bytes[KERNEL_PARAMETERS_MAX + 1]; /* ends with 0 */
    bool threaded; /* its blocks all run at once, and so may wait for each other */
};

extern const struct host_kernel host_kernels[], threaded_kernels[]; /* each ends with a NULL name */

/* Sets recent[write] to the window that holds the access. After a fault it does not return. */
void block_find_window(struct block *block, uint64_t address, size_t size, bool write);
__attribute__((noreturn)) void block_fault(struct block *block, const char *why);
/* Faults the launch, and returns. */
void block_report(struct block *block, const char *why);
/* Whether any block of the launch has faulted. */
bool block_is_doomed(const struct block *block);
/* Faults if the word, as the host sees it, is in host memory. */
void block_check_atomic(struct block *block, const void *word);
