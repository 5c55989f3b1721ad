/* Regions, and the table of the handles by which the daemon knows them. */
#pragma once

#include <gpurdma.h>

#include "proto/cause.h"
#include "proto/list.h"

#define REGION_SIZE_UNKNOWN ((uint64_t)INT64_MAX) /* of an attached region; the daemon checks the bounds */

struct gpurdma_region {
    gpurdma_client *client;
    uint64_t size;
    /* Two regions are known to share bytes if they lie at the same place in the same space. Space 0 is this
     * process's addresses; any other is a file, or one region of a token. */
    uint64_t space, base;
    uint32_t handle;
    struct list uses; /* by prepared copies; under the mutex */
    enum cause lost;  /* why the present daemon refused it; see region_lost */
    uint8_t access;
    bool gpu, remote;
    bool file; /* false for another client's */

    /* An own region. */
    bool may_stage;
    bool allocated; /* its memory goes with it */
    bool lendable;  /* memory that the program has registered, which messages may use; under the mutex */
    uint8_t ways;   /* as the daemon last told */
    int fd;         /* of a file, in which base is the offset; else -1 */
    void *address;
    struct mapping *mapping;
    struct gpu_memory *gpu_memory;
    struct list grants; /* of struct grant_member */

    /* An attached one. */
    struct attachment *attachment;
    uint32_t member;
};

struct handles {
    gpurdma_region **regions; /* by handle */
    uint32_t *released;       /* a stack of the free handles up to highest */
    uint32_t highest, released_count, capacity;
};

static inline enum cause region_lost(const gpurdma_region *region)
{
    return __atomic_load_n(&region->lost, __ATOMIC_RELAXED);
}

int fail_lost(const gpurdma_region *region) __attribute__((cold));

gpurdma_region *region_new(gpurdma_client *client);
/* Without the mutex. The region must have no handle. Takes NULL. */
void region_free(gpurdma_region *region);
/* Frees every region of a client that is being closed. */
void regions_free(gpurdma_client *client, bool forked);

/* With the mutex. handles_add gives each region a handle, or none. */
int handles_add(struct handles *handles, gpurdma_region *const *regions, size_t count);
void handles_remove(struct handles *handles, gpurdma_region *const *regions, size_t count);

static inline gpurdma_region *handles_find(const struct handles *handles, uint32_t handle)
{
    return handle >= 1 && handle <= handles->highest ? handles->regions[handle] : NULL;
}
