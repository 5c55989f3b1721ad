#include "daemon/memory/staging.h"

#include <errno.h>

#include "daemon/control/client.h"
#include "proto/bounce.h"

void staging_init(struct staging *staging, struct node *node)
{
    *staging = (struct staging){.node = node};
    for (size_t side = 0; side < ARRAY_SIZE(staging->halves); side++)
        fair_queue_init(&staging->halves[side].waiting);
}

static void end_wait(struct claim *claim, enum cause cause)
{
    op_finish(claim->staging->node, claim->waiting, cause);
    claim->waiting = NULL;
    if (cause)
        claim->staging = NULL;
}

static void serve_waiting(struct staging *staging, struct staging_half *half)
{
    for (struct claim *claim;
         half->free_count && (claim = fair_queue_pop(&half->waiting, struct claim, link));) {
        claim->slot = half->free_slots[--half->free_count];
        staging->slots_in_use++;
        staging->region->gate.inside++;
        end_wait(claim, CAUSE_NONE);
    }
}

int staging_open(struct staging *staging, struct region *region, uint32_t slot_bytes)
{
    uint32_t per_half = (uint32_t)(region->size / slot_bytes / 2);
    uint32_t *slots = calloc(2 * per_half, sizeof(*slots));
    if (!slots)
        return -ENOMEM;
    staging->region = region;
    staging->slot_bytes = slot_bytes;
    for (uint32_t slot = 0; slot < 2 * per_half; slot++)
        slots[slot] = slot;
    for (size_t side = 0; side < ARRAY_SIZE(staging->halves); side++) {
        staging->halves[side].free_slots = slots + side * per_half;
        staging->halves[side].free_count = per_half;
        serve_waiting(staging, &staging->halves[side]);
    }
    return 0;
}

void staging_close(struct staging *staging, enum cause cause)
{
    if (staging->region)
        region_close(staging->region, cause);
    for (size_t side = 0; side < ARRAY_SIZE(staging->halves); side++)
        for (struct claim *claim;
             (claim = fair_queue_pop(&staging->halves[side].waiting, struct claim, link));)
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
    return region->ways & WAY_STAGED ? &region->client->staged.slots : region->node->pool;
}

uint32_t staging_slot_bytes(unsigned ways)
{
    return ways & WAY_STAGED ? BOUNCE_SLOT_BYTES : POOL_SLOT_BYTES;
}

void claim_take(struct claim *claim, struct staging *staging, enum staging_side side, struct op *op)
{
    *claim = (struct claim){.staging = staging, .waiting = op, .side = side};
    if (staging->region && staging->region->gate.closed) {
        end_wait(claim, staging->region->gate.closed);
        return;
    }
    fair_queue_push(&staging->halves[side].waiting, op->priority, &claim->link);
    if (staging->region)
        serve_waiting(staging, &staging->halves[side]);
    else
        pool_make(staging->node);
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
    gate_leave(staging->node, &staging->region->gate);
    claim->staging = NULL;
    serve_waiting(staging, half);
}
