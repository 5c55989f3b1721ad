/* The regions under large messages: the program's own where they fit, else ones that are made on need. Those
 * of GPU and shared memory are kept for the next message, until they are stale, idle or too many. */
#pragma once

#include <gpurdma.h>

#include "client-lib/messages/payload.h"
#include "client-lib/messages/records.h"
#include "client-lib/progress/progress.h"

/* Under the progress lock. */
struct registrations {
    struct list entries; /* the least recently used first */
    struct alarm idle;
    struct chore sweep;
    bool sweep_due, idle_is_set;
    bool registering; /* so a region that seems to be the program's may be the chore's new one */
};

#define TOO_MANY_BUFFERS "a planned copy takes 64 buffers on each side; use fewer, or several messages"
#define REGION_RELEASED "the program released the region that the message was using; release it afterwards"

_Static_assert(ACCEPT_REGIONS_MAX == 64, "the text names the limit");

/* The pieces of regions under the first bytes of a message's buffers. Set the first five fields, and zero the
 * rest. */
struct cover {
    gpurdma_client *client;
    const struct payload *payload;
    uint64_t bytes;
    unsigned access;
    /* The program is releasing one of the regions, and waits for cover_drop. It may be called again. */
    void (*evict)(struct cover *cover);

    uint64_t covered;
    size_t count;
    struct gpurdma_piece pieces[ACCEPT_REGIONS_MAX];
    struct hold {
        struct list link;
        struct registration *registration;
        struct cover *cover;
    } holds[ACCEPT_REGIONS_MAX];
};

void registrations_init(struct registrations *registrations);

/* With the lock. Takes the regions that there are, and returns whether those cover all. */
bool cover_find(struct cover *cover);
/* In a chore. Registers the rest, or sets the last error. */
int cover_complete(struct cover *cover);
/* With the lock, and before the request ends. */
void cover_drop(struct cover *cover);

/* The rest are called without the lock. */

/* The program is releasing this region. Returns once no message uses it, and nothing kept lies in it. */
void registrations_forget(gpurdma_region *region);
/* Lets go of all that no request holds. */
void registrations_flush(gpurdma_client *client);
