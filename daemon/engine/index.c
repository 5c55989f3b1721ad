#include "daemon/engine/index.h"

#include "daemon/control/client.h"
#include "daemon/engine/transfer.h"

void index_init(struct transfer_index *index)
{
    for (size_t i = 0; i < INDEX_BUCKETS; i++) {
        list_init(&index->by_grant[i]);
        list_init(&index->by_lease[i]);
    }
    list_init(&index->wide);
}

/* NULL if it uses no grant. */
static struct list *list_by_grant(struct transfer_index *index, const struct transfer *transfer)
{
    const struct side *sides[] = {&transfer->src, &transfer->dst, &transfer->word};
    struct list *found = NULL;
    for (size_t i = 0; i < ARRAY_SIZE(sides); i++) {
        const struct handle *handle = sides[i]->handle;
        struct list *list = handle && !handle->own ? index_of_grant(index, &handle->grant_id) : found;
        if (sides[i]->spanned || (found && list != found))
            return &index->wide;
        found = list;
    }
    return found;
}

static void join(struct list *list, struct list *entry)
{
    if (list)
        list_append(list, entry);
    else
        list_init(entry);
}

void index_add(struct transfer_index *index, struct transfer *transfer)
{
    uint64_t lease = transfer->request.lease;
    join(&transfer->client->transfers, &transfer->in_client);
    join(list_by_grant(index, transfer), &transfer->by_grant);
    join(lease ? index_of_lease(index, lease) : NULL, &transfer->by_lease);
}

void index_remove(struct transfer *transfer)
{
    list_remove(&transfer->in_client);
    list_remove(&transfer->by_grant);
    list_remove(&transfer->by_lease);
}
