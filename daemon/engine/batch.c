#include "daemon/engine/batch.h"

#include <stdlib.h>

#include "daemon/engine/intake.h"

#define PIECE_MAX (32 * KIB)
#define BYTES_MAX MIB
#define PREFETCHED 12U

static bool may_lead(const struct ring_request *request)
{
    return request->op == RING_COPY && !(request->flags & ~RING_QUIET) && request->src != request->dst &&
           !request->src_layout_bytes && !request->dst_layout_bytes && request->size - 1 < PIECE_MAX;
}

/* The entry that an id names, if it differs from the first only in its offsets and size. The client can still
 * change it, but what is compared here is taken from the first. */
static inline const struct ring_request *follower(const struct rings *rings, struct transfer *const *running,
                                                  const struct ring_request *first, uint64_t id)
{
    const struct ring_request *entry = ring_plain_part(rings, ring_slot(id));
    const size_t from = offsetof(struct ring_request, op), to = offsetof(struct ring_request, size);
    bool follows = !(id & RING_CANCEL) && !running[ring_slot(id)] &&
                   memcmp((const uint8_t *)entry + from, (const uint8_t *)first + from, to - from) == 0 &&
                   !(entry->src_layout_bytes | entry->dst_layout_bytes);
    return follows ? entry : NULL;
}

static struct batch *batch_new(uint32_t capacity)
{
    size_t list_bytes = layout_bytes(LAYOUT_LIST, capacity);
    struct batch *batch = malloc(sizeof(*batch) + capacity * sizeof(uint64_t) + 2 * list_bytes);
    if (!batch)
        return NULL;
    uint8_t *lists = (uint8_t *)&batch->ids[capacity];
    *batch = (struct batch){.src = (void *)lists, .dst = (void *)(lists + list_bytes)};
    return batch;
}

static inline void put(struct batch *batch, size_t i, uint64_t id, const struct ring_request *entry,
                       uint64_t end)
{
    uint64_t *src = &batch->src->words[2 * i], *dst = &batch->dst->words[2 * i];
    batch->ids[i] = id;
    src[0] = __atomic_load_n(&entry->src_at, __ATOMIC_RELAXED);
    dst[0] = __atomic_load_n(&entry->dst_at, __ATOMIC_RELAXED);
    src[1] = dst[1] = end;
}

struct batch *batch_gather(const struct intake *intake, struct ring_request *first, uint32_t most)
{
    const struct rings *rings = intake->rings;
    struct transfer *const *running = intake->running;
    const uint32_t start = intake->taken;
    struct batch *batch;
    if (most < 2 || !may_lead(first) ||
        !follower(rings, running, first, intake_submission(rings, start + 1)) || !(batch = batch_new(most)))
        return NULL;
    uint64_t end = first->size;
    uint32_t count = 1;
    put(batch, 0, first->id, first, end);
    for (; count < most; count++) {
        if (most - count > PREFETCHED)
            __builtin_prefetch(
                rings->plain_lines[ring_slot(intake_submission(rings, start + count + PREFETCHED))]);
        uint64_t id = intake_submission(rings, start + count);
        const struct ring_request *entry = follower(rings, running, first, id);
        uint64_t size = entry ? __atomic_load_n(&entry->size, __ATOMIC_RELAXED) : 0;
        if (size - 1 >= PIECE_MAX || end + size > BYTES_MAX)
            break;
        put(batch, count, id, entry, end += size);
    }
    if (count == 1) {
        free(batch);
        return NULL;
    }
    first->size = end;
    batch->count = count;
    *batch->src = *batch->dst = (struct layout){.kind = LAYOUT_LIST, .count = count};
    return batch;
}

void batch_complete(const struct batch *batch, struct intake *intake, const struct ring_result *result)
{
    struct rings *rings = intake->rings;
    const struct ring_result common = *result;
    const uint64_t *pieces = batch->src->words;
    const uint32_t count = batch->count, start = intake->completed;
    uint64_t begin = 0;
    for (uint32_t i = 0; i < count; i++) {
        if (count - i > PREFETCHED)
            __builtin_prefetch(&rings->results[ring_slot(batch->ids[i + PREFETCHED])], 1);
        uint64_t id = batch->ids[i] & ~RING_CANCEL, end = pieces[2 * (size_t)i + 1];
        rings->results[ring_slot(id)] = common;
        rings->results[ring_slot(id)].value = end - begin;
        rings->completions[(start + i) % RING_SLOTS] = id;
        begin = end;
    }
    intake->completed += count;
}
