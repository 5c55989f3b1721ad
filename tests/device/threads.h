/* For the double: a block whose threads run side by side, each on a stack of its own, taking turns on one
 * thread of the host. ThreadSanitizer sees each as a thread, ordered only by barriers and atomics. */
#pragma once

#include "tests/cuda/kernel.h"

#define WARP_THREADS 32U

/* Runs body in every thread, and returns once all have ended or the launch has faulted. */
void threads_run(const struct block *block, void (*body)(void *const *parameters), void *const *parameters);

/* The rest is for those threads. Each has a copy of the block. */
struct block *thread_self(void);
/* Returns how many threads voted. */
unsigned thread_sync_block(bool vote);
void thread_sync_warp(uint32_t lanes);
/* These two order no memory. */
uint64_t thread_shuffle(uint32_t lanes, uint64_t value, unsigned from);
uint32_t thread_ballot(uint32_t lanes, bool vote);
/* It waits for something outside its block. */
void thread_pause(void);
