/* A set of device queues. open.c makes it, and set.c tells daemons about it. */
#pragma once

#include "client-lib/client.h"
#include "gpu-agent/queues/memory.h"
#include "proto/device_queue.h"

struct gpurdma_device {
    struct list link; /* in the client's, which changes only within an operation */
    gpurdma_client *client;
    Ctl__Device shape;
    bool refused; /* by the present daemon */

    gpurdma_region *memory;
    struct device_map map;
    uint32_t *handles;                   /* of the regions; 0 once released */
    const gpurdma_region *notifications; /* NULL once released */
    bool notifications_released;
    /* A second mapping of the notifications, which outlasts their release and which nobody else registers. */
    struct queue_range words;

    struct queue_memory *gpu; /* NULL for host threads... */
    void *host_counters;      /* ...which have these */
};

/* Gives the set a number, and has the daemon drain it. */
int set_enrol(gpurdma_device *set);
/* The daemon must be done with it. Its memory region stays. */
void set_free(gpurdma_device *set, bool forked);
