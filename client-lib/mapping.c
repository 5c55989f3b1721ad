#include "client-lib/mapping.h"

#include <search.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include "client-lib/client.h"
#include "proto/shm.h"

/* Ranges that overlap compare as equal, so a search finds the mapping around an address. */
static int compare_ranges(const void *left, const void *right)
{
    const struct mapping *a = left, *b = right;
    if ((uintptr_t)a->address + a->size <= (uintptr_t)b->address)
        return -1;
    return (uintptr_t)b->address + b->size <= (uintptr_t)a->address;
}

static void mapping_free(struct mapping *mapping, bool forked)
{
    if (mapping->address && !forked)
        munmap(mapping->address, mapping->size);
    if (mapping->fd >= 0)
        close(mapping->fd);
    free(mapping);
}

static int mapping_fill(struct mapping *mapping)
{
    mapping->fd = shm_create("gpurdma-region", mapping->size);
    if (mapping->fd < 0)
        return fail_system(-mapping->fd, "create shared memory");
    mapping->address = shm_map(mapping->fd, 0, mapping->size);
    if (!mapping->address)
        return fail_system(errno, "map shared memory");
    int status = shm_commit(mapping->address, mapping->size);
    return status < 0 ? fail_system(-status, "allocate shared memory") : 0;
}

static bool remember(gpurdma_client *client, struct mapping *mapping)
{
    pthread_mutex_lock(&client->mutex);
    bool added = tsearch(mapping, &client->mappings, compare_ranges);
    pthread_mutex_unlock(&client->mutex);
    return added;
}

int mapping_new(gpurdma_client *client, size_t size, struct mapping **mapping)
{
    /* A memfd is not held to the overcommit rules, so a wild size would call the OOM killer. */
    struct sysinfo machine;
    if (sysinfo(&machine) == 0 && size / machine.mem_unit > machine.totalram)
        return fail(-ENOMEM, "%zu bytes are more than this machine's memory; allocate less", size);
    struct mapping *made = calloc(1, sizeof(*made));
    if (!made)
        return fail_memory();
    made->size = roundup(size, (size_t)getpagesize());
    made->references = 1;
    int status = mapping_fill(made);
    if (status == 0 && !remember(client, made))
        status = fail_memory();
    if (status < 0) {
        mapping_free(made, false);
        return status;
    }
    *mapping = made;
    return 0;
}

struct mapping *mapping_get(gpurdma_client *client, void *address, size_t size)
{
    struct mapping first_byte = {.address = address, .size = 1}, *mapping = NULL;
    pthread_mutex_lock(&client->mutex);
    struct mapping **found = tfind(&first_byte, &client->mappings, compare_ranges);
    if (found && range_fits((uint64_t)(first_byte.address - (*found)->address), size, (*found)->size)) {
        mapping = *found;
        mapping->references++;
    }
    pthread_mutex_unlock(&client->mutex);
    return mapping;
}

void mapping_put(gpurdma_client *client, struct mapping *mapping, bool forked)
{
    pthread_mutex_lock(&client->mutex);
    bool last = --mapping->references == 0;
    if (last)
        tdelete(mapping, &client->mappings, compare_ranges);
    pthread_mutex_unlock(&client->mutex);
    if (last)
        mapping_free(mapping, forked);
}
