#include "client-lib/completion.h"

#include "client-lib/sized.h"
#include "proto/cause.h"

#define PREFETCHED_RESULTS 10U

typedef __typeof__(((struct gpurdma_completion *)0)->path) hops;

static void unpack_path(uint32_t path, hops *channels)
{
    memset(channels, 0, sizeof(*channels));
    for (uint16_t *hop = *channels; path & 0xf; path >>= 4)
        *hop++ = (uint16_t)(1U << ((path & 0xf) - 1));
}

/* All but the path. Field by field, since clearing the whole struct first takes longer than the rest. */
static inline void describe(const struct slot *slot, const struct ring_result *result,
                            struct gpurdma_completion *restrict completion)
{
    completion->size = sizeof(*completion);
    completion->request = slot->id;
    completion->context = slot->context;
    completion->status = result->status;
    completion->flags = result->flags & RING_OUTCOME_UNKNOWN ? GPURDMA_OUTCOME_UNKNOWN : 0;
    completion->cause = unlikely(result->status) ? cause_text(result->cause) : "";
    completion->bytes = slot->flags & SLOT_NO_BYTES ? 0 : result->value;
    completion->started_ns = result->started;
    completion->finished_ns = result->finished;
    completion->peer = completion->tag = completion->data = completion->message_bytes = 0;
}

void completion_write(const struct requests *requests, uint32_t index, void *theirs, size_t size)
{
    const struct ring_result *result = &requests->rings->results[index];
    struct gpurdma_completion room, *completion = likely(size == sizeof(room)) ? theirs : &room;
    describe(&requests->slots[index], result, completion);
    unpack_path(result->path, &completion->path);
    if (unlikely(completion == &room))
        sized_write(theirs, size, &room, sizeof(room));
}

/* As completion_write and requests_retire for each, but with the lists and counts mended once for all. */
static size_t take_many(struct requests *requests, unsigned queue, struct gpurdma_completion *completions,
                        size_t capacity)
{
    const struct ring_result *results = requests->rings->results;
    uint16_t *freed = &requests->free_slots[requests->free_count];
    uint32_t index = requests_first_done(requests, queue), path = 0;
    hops channels = {0};
    size_t count = 0;
    for (; count < capacity && index < RING_SLOTS; count++) {
        struct slot *slot = &requests->slots[index];
        /* Requests mostly end in the order of their slots, upwards or downwards. */
        uint32_t next = slot->next, soon = (index + PREFETCHED_RESULTS * (next - index)) % RING_SLOTS;
        __builtin_prefetch(&results[soon]);
        __builtin_prefetch(&requests->slots[soon], 1);
        if (unlikely(results[index].path != path))
            unpack_path(path = results[index].path, &channels);
        describe(slot, &results[index], &completions[count]);
        memcpy(completions[count].path, channels, sizeof(channels));
        slot_give_previous(slot, &results[index]);
        slot->state = SLOT_FREE;
        freed[count] = (uint16_t)index;
        index = next;
    }
    requests->slots[RING_SLOTS + queue].next = (uint16_t)index;
    requests->slots[index].prev = (uint16_t)(RING_SLOTS + queue);
    requests->free_count += (uint32_t)count;
    requests->queues[queue].unretired -= (uint32_t)count;
    return count;
}

size_t completions_take(struct requests *requests, unsigned queue, void *completions, size_t size,
                        size_t capacity)
{
    if (likely(size == sizeof(struct gpurdma_completion)))
        return take_many(requests, queue, completions, capacity);
    size_t count = 0;
    for (uint32_t index; count < capacity && (index = requests_first_done(requests, queue)) < RING_SLOTS;) {
        completion_write(requests, index, (uint8_t *)completions + count++ * size, size);
        requests_retire(requests, index);
    }
    return count;
}
