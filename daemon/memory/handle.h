/* What a client's number for a region stands for: a region of its own, or a member of a grant. */
#pragma once

#include "daemon/memory/grant.h"

struct handle {
    unsigned refs;
    uint32_t number;
    enum cause failure; /* it is being released, or was attached in vain */
    unsigned requests;  /* that use it and have not been reported */

    uint64_t seen_in_walk;

    struct region *own; /* NULL if attached */

    struct grant_id grant_id;
    struct grant *grant; /* a peer's from the start; one of this node's once it has been found */
    uint32_t member;
};

struct handles {
    struct handle **table;
    uint32_t capacity, own_count, attached_count;
    uint64_t walks;
};

static inline struct handle *handle_find(const struct handles *handles, uint32_t number)
{
    return number < handles->capacity ? handles->table[number] : NULL;
}

/* These take references of their own. The first two make handles that have no number, or return NULL. */
struct handle *handle_new_own(struct region *region);
struct handle *handle_new_attached(const struct grant_id *id, struct grant *grant, uint32_t member);
enum cause handle_add_own(struct handles *handles, uint32_t number, struct region *region);
/* grant is a peer's, or NULL for one of this node's. */
enum cause handle_add_attached(struct handles *handles, uint32_t number, const struct grant_id *id,
                               struct grant *grant, uint32_t member);
void handle_remove(struct handles *handles, uint32_t number);

static inline struct handle *handle_ref(struct handle *handle)
{
    handle->refs++;
    return handle;
}

void handle_unref(struct handle *handle);

/* Of a handle that has just been resolved. */
static inline struct region *handle_region(const struct handle *handle)
{
    return handle->own ? handle->own : handle->grant->members[handle->member].region;
}

static inline struct bounds handle_bounds(const struct handle *handle)
{
    return handle->own ? (struct bounds){0} : handle->grant->members[handle->member].bounds;
}

/* Finds the region and checks the access. CAUSE_RETRY means that a waiter should try again. */
enum cause handle_resolve(struct node *node, struct handle *handle, unsigned access, struct region **region);
