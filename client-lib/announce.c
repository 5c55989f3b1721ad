#include "client-lib/announce.h"

#include <stdlib.h>
#include <string.h>

#include "client-lib/client.h"
#include "client-lib/mapping.h"
#include "gpu-agent/gpu.h"

#define BATCH_REGIONS 4096U
/* A batch ends with the region that reaches this. Descriptors are duplicated on their way out, and the usual
 * limit is 1,024. */
#define BATCH_FDS 250U

struct entry {
    Ctl__RegionSpec spec;
    struct gpu_offer offer; /* if spec.gpu */
};

struct batch {
    struct entry *entries;
    Ctl__RegionSpec **specs;
    size_t count;
    int *fds;
    size_t fd_count;
    bool may_stage;
};

static char not_shared[] =
    "the daemon cannot map memory that is not from gpurdma_alloc; allocate it with that";

static int add_fds(struct batch *batch, const int *fds, size_t count)
{
    if (count == 0)
        return 0;
    int *grown = reallocarray(batch->fds, batch->fd_count + count, sizeof(int));
    if (!grown)
        return fail_memory();
    memcpy(grown + batch->fd_count, fds, count * sizeof(int));
    batch->fds = grown;
    batch->fd_count += count;
    return 0;
}

static int offer_gpu(struct batch *batch, struct entry *entry, const gpurdma_region *region)
{
    const struct link *link = &region->client->link;
    struct gpu_offer *offer = &entry->offer;
    gpu_offer_make(region->gpu_memory, link->wants_dmabuf, link->wants_ipc, offer);
    entry->spec.gpu = true;
    entry->spec.dmabuf = offer->dmabuf >= 0;
    entry->spec.dmabuf_offset = offer->dmabuf_offset;
    entry->spec.export = offer->export;
    entry->spec.why = offer->why;
    int status = add_fds(batch, &offer->dmabuf, offer->dmabuf >= 0);
    if (status == 0 && offer->export)
        status = add_fds(batch, offer->chunk_fds, offer->export->n_chunks);
    return status;
}

static int add_region(struct batch *batch, const gpurdma_region *region)
{
    struct entry *entry = &batch->entries[batch->count];
    Ctl__RegionSpec *spec = &entry->spec;
    batch->specs[batch->count++] = spec;
    batch->may_stage |= region->may_stage;
    ctl__region_spec__init(spec);
    spec->handle = region->handle;
    spec->size = region->size;
    spec->may_stage = region->may_stage;
    spec->read_only = !(region->access & ACCESS_WRITE);
    spec->misalignment = region->base % sizeof(uint64_t);
    if (region->file) {
        spec->file = true;
        spec->file_offset = region->base;
        return add_fds(batch, &region->fd, 1);
    }
    if (region->gpu_memory)
        return offer_gpu(batch, entry, region);
    if (!region->mapping) {
        spec->why = not_shared;
        return 0;
    }
    spec->shared = true;
    spec->shared_offset = region->base - (uintptr_t)region->mapping->address;
    return add_fds(batch, &region->mapping->fd, 1);
}

static int batch_fill(struct batch *batch, gpurdma_region *const *regions, size_t count)
{
    batch->entries = calloc(count, sizeof(struct entry));
    batch->specs = calloc(count, sizeof(Ctl__RegionSpec *));
    if (!batch->entries || !batch->specs)
        return fail_memory();
    int status = 0;
    while (status == 0 && batch->count < count && batch->fd_count < BATCH_FDS)
        status = add_region(batch, regions[batch->count]);
    return status;
}

static void batch_free(struct batch *batch)
{
    for (size_t i = 0; i < batch->count; i++)
        if (batch->entries[i].spec.gpu)
            gpu_offer_free(&batch->entries[i].offer);
    free(batch->entries);
    free(batch->specs);
    free(batch->fds);
}

static int batch_send(gpurdma_client *client, const struct batch *batch, gpurdma_region *const *regions,
                      enum cause *cause)
{
    Ctl__Register body = CTL__REGISTER__INIT;
    body.n_regions = batch->count;
    body.regions = batch->specs;
    Ctl__Call call = CALL_OF(ADD, add, &body);
    struct message reply;
    int status = call_exchange(client, &call, batch->fds, batch->fd_count, &reply);
    if (status != 0)
        return status;
    status = reply_status(reply_body(&reply));
    if (reply_body(&reply)->cause)
        *cause = reply_body(&reply)->cause;
    for (size_t i = 0; i < MIN(batch->count, reply_body(&reply)->n_regions); i++)
        __atomic_store_n(&regions[i]->ways, reply_body(&reply)->regions[i]->ways, __ATOMIC_RELAXED);
    message_free(&reply);
    return status;
}

int announce_some(gpurdma_client *client, gpurdma_region *const *regions, size_t *count, enum cause *cause)
{
    struct batch batch = {0};
    *cause = CAUSE_NO_MEMORY; /* unless the daemon names another */
    int status = batch_fill(&batch, regions, MIN(*count, BATCH_REGIONS));
    if (status == 0 && batch.may_stage)
        status = staged_start(client);
    if (status == 0)
        status = batch_send(client, &batch, regions, cause);
    *count = MAX(batch.count, 1);
    batch_free(&batch);
    return status;
}

static void withdraw(gpurdma_client *client, gpurdma_region *const *regions, size_t count)
{
    Ctl__Release body = CTL__RELEASE__INIT;
    Ctl__Call call = CALL_OF(RELEASE, release, &body);
    for (size_t i = 0; i < count; i++) {
        struct message reply;
        body.handle = regions[i]->handle;
        if (call_exchange(client, &call, NULL, 0, &reply) == 0)
            message_free(&reply);
    }
}

int announce_all(gpurdma_client *client, gpurdma_region *const *regions, size_t count)
{
    for (size_t done = 0; done < count;) {
        size_t tried = count - done;
        enum cause cause;
        int status = announce_some(client, regions + done, &tried, &cause);
        if (status != 0) {
            withdraw(client, regions, done);
            return status;
        }
        done += tried;
    }
    return 0;
}
