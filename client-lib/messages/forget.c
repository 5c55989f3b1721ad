#include "client-lib/messages/forget.h"

#include "client-lib/messages/receive.h"
#include "client-lib/messages/send.h"
#include "client-lib/progress/retire.h"

struct search {
    const gpurdma_region *region;
    uint32_t next; /* of the client's local requests */
};

static bool is_in_region(const struct local *local, const gpurdma_region *region)
{
    const struct payload *payload = local->state != SLOT_RUNNING ? NULL : send_buffers(local) ?: receive_buffers(local);
    return payload && payload_overlaps(payload, region->base, region->size);
}

static bool is_clear(void *argument)
{
    struct search *search = argument;
    const struct locals *locals = &search->region->client->progress.locals;
    while (search->next < locals->count && !is_in_region(locals_at(locals, search->next), search->region))
        search->next++;
    return search->next == locals->count;
}

static void cancel_all_in(const gpurdma_region *region)
{
    struct progress *progress = &region->client->progress;
    bool any = false;
    progress_lock(progress);
    for (struct search search = {region, 0}; !is_clear(&search); search.next++) {
        struct local *local = locals_at(&progress->locals, search.next);
        local->cancel(local, CAUSE_RELEASED);
        any = true;
    }
    progress_unlock(progress);
    if (any)
        progress_await(progress, -1, is_clear, &(struct search){region, 0});
}

void messages_forget_region(gpurdma_region *region)
{
    if (region->allocated && progress_is_started(&region->client->progress))
        cancel_all_in(region);
    registrations_forget(region);
}
