/* The regions under large messages: the program's own where they fit, else ones that are made on need. Those
 * of GPU and shared memory are kept for the next message, until they are stale, idle or too many. */
#pragma once

#include <gpurdma.h>

#include "client-lib/progress/progress.h"

/* Under the progress lock. */
struct registrations {
    struct list entries; /* the least recently used first */
    struct alarm idle;
    struct chore sweep;
    bool sweep_due, idle_is_set;
};

/* One request's use of a region. Zeroed, it holds none. */
struct hold {
    struct list link;
    struct registration *registration;
    struct local *local;
    gpurdma_region *region;
    uint64_t offset;
};

enum fit {
    FIT_WITHIN, /* a source */
    FIT_EXACT,  /* a destination, whose token must reach nothing else */
};

void registrations_init(struct registrations *registrations);

/* In a chore. If the program releases the region meanwhile, the request is cancelled. */
int hold_take(gpurdma_client *client, struct hold *hold, struct local *local, struct gpurdma_range range,
              enum fit fit);
/* With the lock, and before the request ends. */
void hold_drop(gpurdma_client *client, struct hold *hold);

/* The rest are called without the lock. */

/* The program is releasing this region. Returns once no message uses it, and nothing kept lies in it. */
void registrations_forget(gpurdma_region *region);
/* Lets go of all that no request holds. */
void registrations_flush(gpurdma_client *client);
