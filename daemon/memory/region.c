#include <errno.h>
#include <sys/mman.h>
#include <unistd.h>

#include "daemon/channels/file/file.h"
#include "daemon/channels/gpu/gpu.h"
#include "daemon/channels/verbs/verbs.h"
#include "daemon/control/client.h"
#include "daemon/memory/grant.h"
#include "proto/shm.h"

struct forgetting {
    struct agent_call call;
    struct region *region;
};

static uint64_t page_offset(const struct region *region)
{
    return region->fd_offset % (uint64_t)sysconf(_SC_PAGESIZE);
}

int region_map(struct region *region, int fd, uint64_t offset, struct failure *failure)
{
    region->fd = fd;
    region->fd_offset = offset;
    if (!shm_is_safe(fd, offset, region->size))
        return failure_set(failure, CAUSE_INVALID,
                           "shared memory must be a memfd of the stated size, sealed against shrinking");
    uint64_t lead = page_offset(region);
    uint8_t *mapping = shm_map(fd, offset - lead, lead + region->size);
    if (!mapping)
        return failure_set(failure, CAUSE_NO_MEMORY,
                           "the daemon cannot map %llu bytes: %m; release some regions, or raise "
                           "vm.max_map_count",
                           (unsigned long long)region->size);
    region->base = mapping + lead;
    region->misalignment = (uint8_t)(offset % sizeof(uint64_t));
    region->ways |= WAY_SHARED;
    return 0;
}

void region_prefault(struct region *region)
{
    /* A hole would be filled at the daemon's expense, and an honest library leaves none. */
    off_t hole = lseek(region->fd, (off_t)region->fd_offset, SEEK_HOLE);
    if (hole >= (off_t)(region->fd_offset + region->size))
        madvise(region->base - page_offset(region), page_offset(region) + region->size, MADV_POPULATE_WRITE);
}

void region_unmap(struct region *region)
{
    verbs_unpin(region);
    file_detach(region);
    if (region->base)
        munmap(region->base - page_offset(region), page_offset(region) + region->size);
    if (region->fd >= 0)
        close(region->fd);
    region->base = NULL;
    region->fd = -1;
}

static void unmap_on_worker(struct work *work)
{
    region_unmap(container_of(work, struct region, unmapping));
}

static void account(struct region *region, void (*change)(struct tenant *, enum quota, uint64_t))
{
    struct tenant *tenant = region->client->tenant;
    change(tenant, QUOTA_REGIONS, 1);
    change(tenant, QUOTA_DESCRIPTORS, (uint64_t)region->holds_descriptor + region->chunk_count);
    change(tenant, QUOTA_PINNED_BYTES, region->holds_mapping || region->holds_dmabuf ? region->size : 0);
}

static void mark_released(struct work *work)
{
    struct region *region = container_of(work, struct region, unmapping);
    region->released = true;
    if (region->client) {
        account(region, tenant_refund);
        region->client->unreleased--;
        region->client->descriptors -= region->holds_descriptor;
        region->client->mapped_bytes -= region->holds_mapping ? region->size : 0;
    }
    engine_changed(region->node);
    region_unref(region);
}

static void after_agent(struct agent_call *call)
{
    struct forgetting *forgetting = container_of(call, struct forgetting, call);
    struct region *region = forgetting->region;
    free(forgetting);
    work_start(region->node, &region->unmapping, unmap_on_worker, mark_released);
}

static void release_when_quiet(struct waiter *waiter)
{
    struct region *region = container_of(waiter, struct region, closing);
    struct forgetting *forgetting = NULL;
    if (!gate_is_quiet(&region->gate) ||
        (region->agent_memory && !(forgetting = calloc(1, sizeof(*forgetting))))) {
        engine_wait(region->node, waiter);
    } else if (forgetting) {
        forgetting->call.done = after_agent;
        forgetting->region = region;
        agent_forget(region, &forgetting->call);
    } else if (region->file) {
        strand_start(&region->client->file_work, &region->unmapping, unmap_on_worker, mark_released);
    } else if (region->fd >= 0 || region->keys[0]) {
        work_start(region->node, &region->unmapping, unmap_on_worker, mark_released);
    } else {
        mark_released(&region->unmapping);
    }
}

struct region *region_new(struct node *node, uint64_t size)
{
    struct region *region = calloc(1, sizeof(*region));
    if (!region)
        return NULL;
    region->node = node;
    region->refs = 1;
    region->size = size;
    region->fd = -1;
    gate_init(&region->gate);
    list_init(&region->memberships);
    waiter_init(&region->closing, release_when_quiet);
    return region;
}

void region_set_owner(struct region *region, struct client *client, uint32_t handle)
{
    region->client = client_ref(client);
    region->handle = handle;
    account(region, tenant_charge);
    client->unreleased++;
    client->descriptors += region->holds_descriptor;
    client->mapped_bytes += region->holds_mapping ? region->size : 0;
}

void region_unref(struct region *region)
{
    if (!region || --region->refs)
        return;
    for (size_t rail = 0; region->remote && rail < RAILS_MAX; rail++)
        free(region->keys[rail]);
    if (region->client)
        client_unref(region->client);
    free(region->why);
    free(region);
}

void region_close(struct region *region, enum cause cause)
{
    if (region->gate.closed)
        return;
    region->gate.closed = cause;
    for (struct member *member; (member = list_first(&region->memberships, struct member, in_region));)
        grant_close(member->grant, cause);
    engine_wait(region->node, &region_ref(region)->closing);
    engine_changed(region->node);
}
