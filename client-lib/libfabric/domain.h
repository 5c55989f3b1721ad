/* A domain, and how its requests' completions reach whoever waits for them. */
#pragma once

#include "client-lib/libfabric/provider.h"

#define INJECT_SLOTS 256U

struct domain {
    struct fid_domain fid;
    struct fabric *fabric;
    gpurdma_client *client;
    pthread_mutex_t lock;
    unsigned users;
    bool hmem, virtual_addresses, own_keys, manual_progress;

    gpurdma_queue *queue;     /* polled by the program's threads */
    gpurdma_queue *own_queue; /* polled by nobody, for requests that a call waits for */
    struct list spare_ops;
    size_t op_count, accesses;
    struct mr *mrs; /* by key */

    /* For what must go on while the program makes no call. It starts on first need. */
    struct {
        gpurdma_queue *queue;
        pthread_t thread;
        int queue_fd, stop_fd;
    } service;

    /* Registered memory for the sources of injected writes. */
    struct {
        gpurdma_region *region;
        uint8_t *bytes;
        uint16_t free[INJECT_SLOTS];
        unsigned free_count;
    } slots;
};

static inline void domain_lock(struct domain *domain)
{
    pthread_mutex_lock(&domain->lock);
}

static inline void domain_unlock(struct domain *domain)
{
    pthread_mutex_unlock(&domain->lock);
}

int domain_open(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain, void *context);
/* Without the lock. An object joins its domain, and leaves it unless it has users of its own. */
void domain_join(struct domain *domain);
int domain_leave(struct domain *domain, const unsigned *object_users);

/* Without the lock. Hands out a batch of completions, and returns whether there were any. */
bool domain_progress(struct domain *domain);
int service_start(struct domain *domain);
/* Without the lock. */
void service_stop(struct domain *domain);

/* An eventfd on a bell, which is a list of them. */
struct sleeper {
    struct list link;
    int fd;
};

void bell_ring_all(struct list *bell);

static inline void bell_ring(struct list *bell)
{
    if (!list_empty(bell))
        bell_ring_all(bell);
}

/* Without the lock. Makes progress, then sleeps, until is_ready says so, which is called with the lock and
 * again whenever the bell rings. Returns 0, -FI_ETIMEDOUT, or why it cannot sleep. */
int domain_wait(struct domain *domain, struct list *bell, int timeout_ms, bool (*is_ready)(void *argument),
                void *argument);
