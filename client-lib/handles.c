#include <stdlib.h>

#include "client-lib/error.h"
#include "client-lib/region.h"
#include "proto/ring.h"

static int reserve(struct handles *handles, size_t highest)
{
    if (highest < handles->capacity)
        return 0;
    size_t capacity = MAX(highest + 1, 2 * (size_t)handles->capacity);
    gpurdma_region **regions = reallocarray(handles->regions, capacity, sizeof(gpurdma_region *));
    if (!regions)
        return fail_memory();
    handles->regions = regions;
    uint32_t *released = reallocarray(handles->released, capacity, sizeof(*released));
    if (!released)
        return fail_memory();
    handles->released = released;
    handles->capacity = (uint32_t)capacity;
    return 0;
}

int handles_add(struct handles *handles, gpurdma_region *const *regions, size_t count)
{
    size_t used = handles->highest - handles->released_count;
    if (count > RING_HANDLES_MAX - used)
        return fail(-EDQUOT,
                    "a client can have %u regions, and this one has %zu and asks for %zu; release some",
                    RING_HANDLES_MAX, used, count);
    int status = reserve(handles, used + count);
    if (status < 0)
        return status;
    for (size_t i = 0; i < count; i++) {
        uint32_t handle =
            handles->released_count ? handles->released[--handles->released_count] : ++handles->highest;
        handles->regions[handle] = regions[i];
        regions[i]->handle = handle;
    }
    return 0;
}

void handles_remove(struct handles *handles, gpurdma_region *const *regions, size_t count)
{
    for (size_t i = count; i > 0; i--) {
        uint32_t handle = regions[i - 1]->handle;
        handles->regions[handle] = NULL;
        handles->released[handles->released_count++] = handle;
        regions[i - 1]->handle = 0;
    }
}
