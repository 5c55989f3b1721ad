#include "client-lib/completion.h"

#include "client-lib/sized.h"
#include "proto/cause.h"

#define PREFETCHED_RESULTS 10U

static void describe(const struct requests *requests, uint32_t index, struct gpurdma_completion *completion)
{
    const struct ring_result *result = &requests->rings->results[index];
    *completion = (struct gpurdma_completion){
        .size = sizeof(*completion),
        .request = requests->slots[index].id,
        .context = requests->slots[index].context,
        .status = result->status,
        .flags = result->flags & RING_OUTCOME_UNKNOWN ? GPURDMA_OUTCOME_UNKNOWN : 0,
        .cause = result->status ? cause_text(result->cause) : "",
        .bytes = requests->slots[index].flags & SLOT_NO_BYTES ? 0 : result->value,
        .started_ns = result->started,
        .finished_ns = result->finished,
    };
    uint16_t *hop = completion->path;
    for (uint32_t path = result->path; path & 0xf; path >>= 4)
        *hop++ = (uint16_t)(1U << ((path & 0xf) - 1));
}

void completion_write(const struct requests *requests, uint32_t index, void *completion, size_t size)
{
    if (likely(size == sizeof(struct gpurdma_completion))) {
        describe(requests, index, completion);
        return;
    }
    struct gpurdma_completion ours;
    describe(requests, index, &ours);
    sized_write(completion, size, &ours, sizeof(ours));
}

size_t completions_take(struct requests *requests, unsigned queue, void *completions, size_t size,
                        size_t capacity)
{
    size_t count = 0;
    for (uint32_t index; count < capacity && (index = requests_first_done(requests, queue)) < RING_SLOTS;) {
        /* Requests mostly end in the order of their slots, upwards or downwards. */
        uint32_t soon = (index + PREFETCHED_RESULTS * (requests->slots[index].next - index)) % RING_SLOTS;
        __builtin_prefetch(&requests->rings->results[soon]);
        __builtin_prefetch(&requests->slots[soon], 1);
        completion_write(requests, index, (uint8_t *)completions + count++ * size, size);
        requests_retire(requests, index);
    }
    return count;
}
