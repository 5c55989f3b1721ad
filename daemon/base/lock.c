#include <sys/eventfd.h>

#include "daemon/node.h"

void node_lock(struct node *node)
{
    __atomic_fetch_add(&node->contenders, 1, __ATOMIC_RELAXED);
    pthread_mutex_lock(&node->lock);
    __atomic_fetch_sub(&node->contenders, 1, __ATOMIC_RELAXED);
    node->now = clock_now();
}

void node_unlock(struct node *node)
{
    bool wake = engine_claim_wake(node);
    pthread_mutex_unlock(&node->lock);
    if (wake)
        eventfd_write(node->engine.wake_fd, 1);
}
