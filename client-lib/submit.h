/* Turns a checked request into a slot and a ring entry. */
#pragma once

#include "client-lib/client.h"

#define PREFETCHED_SLOTS 6U

/* A request on its way to a slot. */
struct submission {
    struct ring_request entry;
    void *context;
    struct block *block; /* one use of it is the slot's once it is submitted */
    uint64_t *previous;
    bool no_wait;
    struct carried {
        const struct gpurdma_message *message; /* the caller's, or NULL */
        uint64_t data;
        uint16_t flags;
        uint8_t topic;
    } carried;
};

/* Checks the options, which may be NULL, and fills in all that follows from them. */
int submission_init(struct submission *submission, gpurdma_client *client, enum ring_op op,
                    const struct gpurdma_copy_opts *opts);
/* Checks and sets the word of a signal or an atomic; `role` names its region in errors. */
int submission_set_word(struct submission *submission, const gpurdma_region *region, uint64_t offset,
                        unsigned access, const char *role);
int submit(gpurdma_client *client, const struct submission *submission, gpurdma_request *request);
/* Submits all or none, as a fan-out if they are several. ids may be NULL. */
int submit_together(gpurdma_client *client, const struct submission *submissions, size_t count,
                    gpurdma_request *ids);

/* Closing a lease needs no daemon, and is done in two steps, of which the second never waits. */
#define SUBMIT_NO_ROOM 1
int submit_await_room(gpurdma_client *client, bool no_wait);
int submit_lease_close(gpurdma_client *client, const struct submission *submission, gpurdma_request *request);

/* With requests.lock and a free slot: takes it for a running request, and returns the request's id. */
static inline uint64_t submit_take_slot(struct requests *requests, uint8_t queue, uint8_t flags,
                                        void *context)
{
    uint32_t index = requests->free_slots[--requests->free_count];
    struct slot *slot = &requests->slots[index];
    /* With thousands outstanding, a slot has left the cache by the time that it is used again. */
    uint32_t soon = requests->free_slots[(requests->free_count - PREFETCHED_SLOTS) % RING_SLOTS];
    __builtin_prefetch(requests->rings->plain_lines[soon], 1);
    __builtin_prefetch(&requests->slots[soon], 1);
    slot->id = (slot->id | index) + RING_SLOTS;
    slot->context = context;
    slot->state = SLOT_RUNNING;
    slot->flags = flags;
    slot->queue = queue;
    requests->queues[queue].unretired++;
    return slot->id;
}
