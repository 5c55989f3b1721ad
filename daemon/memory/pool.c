/* The daemon's staging pool, which is made when it is first needed. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "daemon/base/log.h"
#include "daemon/channels/verbs/verbs.h"
#include "daemon/memory/staging.h"
#include "proto/shm.h"

struct making {
    struct work work;
    struct node *node;
    uint64_t wanted_bytes;
    struct region *region;
    struct failure failure;
};

static struct region *try_size(struct node *node, uint64_t size, struct failure *failure)
{
    struct region *region = region_new(node, size);
    int fd = region ? shm_create("gpurdma-pool", size) : -ENOMEM;
    if (fd < 0) {
        failure_set(failure, CAUSE_NO_MEMORY, "%s", strerror(-fd));
    } else if (region_map(region, fd, 0, failure) == 0) {
        if (shm_commit(region->base, size) < 0)
            failure_set(failure, CAUSE_NO_MEMORY, "out of memory; lower --staging-bytes");
        else if (verbs_pin(region, failure) == 0)
            return region;
    }
    if (region)
        region_unmap(region);
    region_unref(region);
    return NULL;
}

/* Most of the locked memory stays for clients, whose smallest staged region takes their bounce slots. */
static uint64_t share_of_locked_memory(void)
{
    struct rlimit limit;
    return getrlimit(RLIMIT_MEMLOCK, &limit) == 0 ? limit.rlim_cur / 4 : UINT64_MAX;
}

/* As large as configured, or else what locked memory can spare. */
static void make(struct work *work)
{
    struct making *making = container_of(work, struct making, work);
    const uint64_t step = 2 * POOL_SLOT_BYTES;
    for (uint64_t size = making->wanted_bytes / step * step;; size = size / 2 / step * step) {
        making->region = try_size(making->node, size, &making->failure);
        if (making->region || making->failure.cause != CAUSE_MEMLOCK || size <= step)
            return;
        log_warning("trying a smaller staging pool: %s", making->failure.text);
        size = MAX(MIN(size, 2 * share_of_locked_memory()), 2 * step);
    }
}

static void install(struct work *work)
{
    struct making *making = container_of(work, struct making, work);
    struct staging *pool = making->node->pool;
    pool->being_made = false;
    engine_changed(making->node);
    if (!making->region) {
        log_error("cannot make the staging pool: %s", making->failure.text);
        staging_close(pool, making->failure.cause);
    } else if (staging_open(pool, making->region, POOL_SLOT_BYTES) < 0) {
        region_close(making->region, CAUSE_NO_MEMORY);
        region_unref(making->region);
        staging_close(pool, CAUSE_NO_MEMORY);
    }
    free(making);
}

void pool_make(struct node *node)
{
    if (node->pool->being_made)
        return;
    struct making *making = calloc(1, sizeof(*making));
    if (!making) {
        staging_close(node->pool, CAUSE_NO_MEMORY);
        return;
    }
    making->node = node;
    making->wanted_bytes = node->options.staging_bytes;
    node->pool->being_made = true;
    work_start(node, &making->work, make, install);
}
