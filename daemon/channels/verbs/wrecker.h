/* A wrecker is the thread that frees what a rail's connections had on the device. On a dead port the kernel
 * can make that take a minute, so it is not left to the workers, whom registrations and releases need. */
#pragma once

#include <pthread.h>
#include <rdma/rdma_cma.h>

#include "proto/list.h"

struct queues;

struct wrecker {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct list wrecks;
    pthread_t thread;
    bool started, closing;
};

/* All on the control thread, without the node's lock. */
void wrecker_init(struct wrecker *wrecker);
/* Events that still come for the id or the queues have no context. Either may be NULL. */
void wrecker_take(struct wrecker *wrecker, struct rdma_cm_id *id, const struct queues *queues);
/* Returns once all is freed. */
void wrecker_close(struct wrecker *wrecker);
