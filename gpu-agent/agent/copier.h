/* Serves the ring: one thread feeds the lanes, and another makes the copies that block. */
#pragma once

#include <pthread.h>

#include "gpu-agent/agent/gpus.h"
#include "proto/agent_ring.h"

struct copier {
    const struct gpus *gpus;
    struct agent_ring *ring;
    int doorbell;
    struct copy copies[AGENT_JOBS];

    /* The feeding thread's. */
    uint32_t taken;
    struct list lanes; /* that are not idle */

    pthread_mutex_t lock; /* for the completions, and what follows */
    pthread_cond_t unpinned_came;
    struct list unpinned;
    uint64_t logged_at;
};

/* Starts the threads, which run until the process ends. Returns 0 or a negative errno. */
int copier_start(struct copier *copier, const struct gpus *gpus, struct agent_ring *ring, int doorbell);
