#include "daemon/memory/staging.h"

#include <errno.h>

#include "daemon/base/log.h"
#include "daemon/channels/verbs/verbs.h"
#include "daemon/control/client.h"
#include "proto/bounce.h"
#include "proto/shm.h"

int staging_open(struct staging *staging, struct region *region, uint32_t slot_bytes)
{
    uint32_t per_half = (uint32_t)(region->size / slot_bytes / 2);
    uint32_t *slots = calloc(2 * per_half, sizeof(*slots));
    if (!slots)
        return -ENOMEM;
    *staging = (struct staging){.region = region, .slot_bytes = slot_bytes};
    for (uint32_t slot = 0; slot < 2 * per_half; slot++)
        slots[slot] = slot;
    for (size_t side = 0; side < ARRAY_SIZE(staging->halves); side++) {
        struct staging_half *half = &staging->halves[side];
        half->free_slots = slots + side * per_half;
        half->free_count = per_half;
        for (int priority = 0; priority < PRIORITY_COUNT; priority++)
            list_init(&half->waiting[priority]);
    }
    return 0;
}

static struct claim *next_waiting(struct staging_half *half)
{
    struct claim *claim = NULL;
    for (int priority = PRIORITY_COUNT - 1; priority >= 0 && !claim; priority--)
        claim = list_pop(&half->waiting[priority], struct claim, link);
    return claim;
}

static void end_wait(struct claim *claim, enum cause cause)
{
    op_finish(claim->staging->region->node, claim->waiting, cause);
    claim->waiting = NULL;
    if (cause)
        claim->staging = NULL;
}

void staging_close(struct staging *staging, enum cause cause)
{
    if (!staging->region)
        return;
    region_close(staging->region, cause);
    for (size_t side = 0; side < ARRAY_SIZE(staging->halves); side++)
        for (struct claim *claim; (claim = next_waiting(&staging->halves[side]));)
            end_wait(claim, cause);
}

void staging_free(struct staging *staging)
{
    free(staging->halves[0].free_slots);
    region_unref(staging->region);
    *staging = (struct staging){0};
}

struct staging *staging_for(const struct region *region)
{
    return region->ways & WAY_IPC ? region->node->pool : &region->client->staged.slots;
}

uint32_t staging_slot_bytes(unsigned ways)
{
    return ways & WAY_IPC ? POOL_SLOT_BYTES : BOUNCE_SLOT_BYTES;
}

static void serve_waiting(struct staging *staging, struct staging_half *half)
{
    for (struct claim *claim; half->free_count && (claim = next_waiting(half));) {
        claim->slot = half->free_slots[--half->free_count];
        staging->slots_in_use++;
        staging->region->gate.inside++;
        end_wait(claim, CAUSE_NONE);
    }
}

void claim_take(struct claim *claim, struct staging *staging, enum staging_side side, struct op *op)
{
    *claim = (struct claim){.staging = staging, .waiting = op, .side = side};
    if (staging->region->gate.closed) {
        end_wait(claim, staging->region->gate.closed);
        return;
    }
    list_append(&staging->halves[side].waiting[op->priority], &claim->link);
    serve_waiting(staging, &staging->halves[side]);
}

void claim_release(struct claim *claim)
{
    struct staging *staging = claim->staging;
    if (!staging)
        return;
    if (claim->waiting) {
        list_remove(&claim->link);
        end_wait(claim, CAUSE_RETRY);
        return;
    }
    struct staging_half *half = &staging->halves[claim->side];
    half->free_slots[half->free_count++] = claim->slot;
    staging->slots_in_use--;
    gate_leave(staging->region->node, &staging->region->gate);
    claim->staging = NULL;
    serve_waiting(staging, half);
}

static struct region *try_pool(struct node *node, uint64_t size, struct failure *failure)
{
    struct region *region = region_new(node, size);
    int fd = region ? shm_create("gpurdma-pool", size) : -ENOMEM;
    if (fd < 0) {
        failure_set(failure, CAUSE_NO_MEMORY, "the daemon cannot make its staging pool: %s", strerror(-fd));
    } else if (region_map(region, fd, 0, failure) == 0) {
        if (shm_commit(region->base, size) < 0)
            failure_set(failure, CAUSE_NO_MEMORY, "no memory for the staging pool; lower --staging-bytes");
        else if (verbs_pin(region, failure) == 0)
            return region;
    }
    if (region)
        region_unmap(region);
    region_unref(region);
    return NULL;
}

struct region *pool_create(struct node *node, struct failure *failure)
{
    const uint64_t step = 2 * POOL_SLOT_BYTES;
    for (uint64_t size = node->options.staging_bytes / step * step;; size = size / 2 / step * step) {
        struct failure attempt = {0};
        struct region *region = try_pool(node, size, &attempt);
        if (region)
            return region;
        if (attempt.cause != CAUSE_MEMLOCK || size == step) {
            *failure = attempt;
            return NULL;
        }
        log_warning("trying a smaller staging pool: %s", attempt.text);
    }
}
