/* Registration, all or nothing, in three stages: a worker maps and pins, the agent imports, and a worker pins
 * the bounce slots if a region turns out to need them. */
#include <stdio.h>
#include <unistd.h>

#include "daemon/channels/file/file.h"
#include "daemon/channels/gpu/gpu.h"
#include "daemon/channels/verbs/verbs.h"
#include "daemon/control/call.h"
#include "daemon/control/control.h"
#include "daemon/control/disposal.h"
#include "daemon/control/socket.h"
#include "proto/limits.h"
#include "proto/shm.h"
#include "proto/text.h"

#define REGION_BYTES_MAX (1ULL << 46)

struct entry {
    struct registration *registration;
    const Ctl__RegionSpec *spec;
    size_t first_fd;
    struct region *region;
    struct agent_call import;
};

struct registration {
    struct client *client;
    uint64_t serial;
    struct message message;
    struct work work;
    struct task continuing;
    struct failure failure;
    size_t imports;
    bool needs_bounce;
    size_t count;
    struct entry entries[];
};

static void add_reason(struct region *region, const char *what, const char *reason)
{
    char why[512];
    snprintf(why, sizeof(why), "%s%s%s%s", region->why ? region->why : "", region->why ? "; " : "", what,
             reason);
    text_clean(why, sizeof(why), why);
    free(region->why);
    region->why = strdup(why);
}

static void free_registration(struct registration *registration)
{
    struct client *client = registration->client;
    for (size_t i = 0; i < registration->count; i++) {
        if (registration->failure.cause)
            region_close(registration->entries[i].region, CAUSE_REVOKED);
        region_unref(registration->entries[i].region);
    }
    dispose_of_rest(client, &registration->message);
    message_free(&registration->message);
    free(registration);
    client->registering = false;
    socket_resume(client);
    engine_changed(client->node);
    client_unref(client);
}

static void add_handles(struct registration *registration, uint32_t *numbers)
{
    struct handles *handles = &registration->client->handles;
    enum cause cause = numbers ? CAUSE_NONE : CAUSE_NO_MEMORY;
    size_t added = 0;
    while (!cause && added < registration->count) {
        struct region *region = registration->entries[added].region;
        if (!(cause = handle_add_own(handles, region->handle, region)))
            numbers[added++] = region->handle;
    }
    if (!cause)
        return;
    while (added)
        handle_remove(handles, numbers[--added]);
    failure_set(&registration->failure, cause, "%s", cause_text(cause));
}

static void conclude(struct work *work)
{
    struct registration *registration = container_of(work, struct registration, work);
    struct client *client = registration->client;
    if (client->closing || client->node->stopping) {
        registration->failure.cause = CAUSE_CANCELLED;
    } else {
        uint32_t *numbers = calloc(registration->count, sizeof(*numbers));
        if (!registration->failure.cause)
            add_handles(registration, numbers);
        if (registration->failure.cause)
            reply_failure(client, registration->serial, &registration->failure);
        else
            reply_regions(client, registration->serial, numbers, registration->count);
        free(numbers);
    }
    free_registration(registration);
}

static void pin_bounce(struct work *work)
{
    struct registration *registration = container_of(work, struct registration, work);
    verbs_pin(registration->client->staged.slots.region, &registration->failure);
}

static void settle_ways(struct registration *registration, struct entry *entry)
{
    struct region *region = entry->region;
    struct client *client = registration->client;
    struct node *node = client->node;
    if (entry->spec->export && !entry->import.failure.cause)
        region->ways |= WAY_IPC;
    else if (entry->spec->export)
        add_reason(region, "no ipc way: ", entry->import.failure.text);
    if (!(region->ways & (WAY_SHARED | WAY_IPC | WAY_FILE)) && entry->spec->may_stage &&
        client->staged.bounce)
        region->ways |= WAY_STAGED;

    if (!region->ways)
        failure_set(&registration->failure, CAUSE_NO_PATH,
                    "only the staged way reaches this memory, and GPURDMA_REGISTER_NO_STAGED refuses it: %s",
                    region->why ? region->why : "use gpurdma_alloc");
    if ((region->ways & WAY_IPC) && *node->listen && !node->pool->region)
        pool_make(node); /* so that the first copy need not wait for it */
    registration->needs_bounce |=
        (region->ways & WAY_STAGED) && node->rail_count && !client->staged.slots.region->keys[0];
}

static void after_imports(struct task *task)
{
    struct registration *registration = container_of(task, struct registration, continuing);
    for (size_t i = 0; i < registration->count && !registration->failure.cause; i++)
        settle_ways(registration, &registration->entries[i]);
    if (!registration->failure.cause && registration->needs_bounce)
        work_start(registration->client->node, &registration->work, pin_bounce, conclude);
    else
        conclude(&registration->work);
}

static void after_import(struct agent_call *call)
{
    struct registration *registration = container_of(call, struct entry, import)->registration;
    if (--registration->imports == 0)
        control_post(registration->client->node, &registration->continuing);
}

static void start_import(struct registration *registration, struct entry *entry)
{
    const Ctl__GpuExport *export = entry->spec->export;
    size_t first = entry->first_fd + entry->spec->shared + entry->spec->dmabuf;
    int *fds = export->n_chunks ? registration->message.fds + first : NULL;
    registration->imports++;
    entry->import.done = after_import;
    agent_import(entry->region, export, fds, &entry->import);
    for (size_t i = 0; i < export->n_chunks; i++)
        message_take_fd(&registration->message, first + i);
}

static void import_all(struct work *work)
{
    struct registration *registration = container_of(work, struct registration, work);
    for (size_t i = 0; i < registration->count && !registration->failure.cause; i++)
        if (registration->entries[i].spec->export)
            start_import(registration, &registration->entries[i]);
    if (!registration->imports)
        after_imports(&registration->continuing);
}

static int reach_memory(struct registration *registration, const struct entry *entry)
{
    const Ctl__RegionSpec *spec = entry->spec;
    struct region *region = entry->region;
    struct failure *failure = &registration->failure;
    if (spec->file)
        return file_attach(region, message_take_fd(&registration->message, entry->first_fd),
                           spec->file_offset, failure);
    if (spec->shared) {
        int fd = message_take_fd(&registration->message, entry->first_fd);
        if (region_map(region, fd, spec->shared_offset, failure) < 0)
            return -1;
        region_prefault(region);
        region->home = home_of_memory(region->base);
        return verbs_pin(region, failure);
    }
    if (spec->export)
        region->home = home_of_gpu(spec->export->uuid.data, spec->export->uuid.len);
    struct failure refusal;
    if (spec->gpu && !region->node->rail_count)
        add_reason(region, "no direct way: ", "the daemon uses no RDMA device (see 'gpurdmactl devices')");
    else if (spec->dmabuf && verbs_pin_dmabuf(region, registration->message.fds[entry->first_fd],
                                              spec->dmabuf_offset, &refusal) < 0)
        add_reason(region, "no direct way: ", refusal.text);
    else if (spec->dmabuf)
        region->ways |= WAY_DIRECT;
    return 0;
}

static void reach_all(struct work *work)
{
    struct registration *registration = container_of(work, struct registration, work);
    for (size_t i = 0; i < registration->count && reach_memory(registration, &registration->entries[i]) == 0;
         i++)
        ;
}

static size_t count_fds(const Ctl__RegionSpec *spec)
{
    return (size_t)spec->file + (size_t)spec->shared + (size_t)spec->dmabuf +
           (spec->export ? spec->export->n_chunks : 0);
}

static int check_limits(const struct client *client, size_t count, uint64_t descriptors,
                        uint64_t mapped_bytes, struct failure *failure)
{
    const struct control *control = client->node->control;
    if (client->unreleased + count > CLIENT_REGIONS_MAX)
        return failure_set(failure, CAUSE_QUOTA,
                           "a client can have %u regions of its own, and this one has %u; release some, or "
                           "register fewer, larger ones",
                           CLIENT_REGIONS_MAX, client->unreleased);
    if (client->descriptors + descriptors > control->descriptors_each)
        return failure_set(failure, CAUSE_QUOTA,
                           "a client can have %llu shared regions and files; release some, or raise the "
                           "daemon's LimitNOFILE= and vm.max_map_count",
                           (unsigned long long)control->descriptors_each);
    if (client->mapped_bytes + mapped_bytes > control->mapped_bytes_each)
        return failure_set(failure, CAUSE_QUOTA,
                           "a client's shared regions can have %llu MiB in all; release some",
                           (unsigned long long)(control->mapped_bytes_each / MIB));
    return 0;
}

/* Those of a region are its file or its shared memory, its dma-buf, and its chunks. */
static bool kept_memory_is_plain(const Ctl__Register *add, const int *fds)
{
    for (size_t i = 0, first = 0; i < add->n_regions; i++) {
        const Ctl__RegionSpec *spec = add->regions[i];
        for (size_t at = spec->file + spec->dmabuf; at < count_fds(spec); at++)
            if (!descriptor_is_plain(fds[first + at]))
                return false;
        first += count_fds(spec);
    }
    return true;
}

static int check_specs(const struct call *call, struct failure *failure)
{
    const Ctl__Register *add = call->body->add;
    uint64_t descriptors = 0, mapped_bytes = 0;
    size_t fds = 0;
    bool sound = add->n_regions;
    for (size_t i = 0; i < add->n_regions; i++) {
        const Ctl__RegionSpec *spec = add->regions[i];
        if (spec->size > REGION_BYTES_MAX)
            return failure_set(failure, CAUSE_INVALID,
                               "a region can have 64 TiB, not %llu bytes; register it in parts",
                               (unsigned long long)spec->size);
        sound &= spec->size && !(spec->file && (spec->gpu || spec->shared)) &&
                 !(spec->gpu ? spec->shared : spec->dmabuf || spec->export);
        fds += count_fds(spec);
        descriptors += spec->shared || spec->file;
        mapped_bytes += spec->shared ? spec->size : 0;
    }
    if (!sound || fds != call->message->fd_count || !kept_memory_is_plain(add, call->message->fds))
        return failure_set(failure, CAUSE_INVALID, "%s", cause_text(CAUSE_INVALID));
    return check_limits(call->client, add->n_regions, descriptors, mapped_bytes, failure);
}

static int check_tenant(const struct call *call, struct failure *failure)
{
    const Ctl__Register *add = call->body->add;
    uint64_t wanted[QUOTA_COUNT] = {[QUOTA_REGIONS] = add->n_regions};
    for (size_t i = 0; i < add->n_regions; i++) {
        const Ctl__RegionSpec *spec = add->regions[i];
        wanted[QUOTA_DESCRIPTORS] += count_fds(spec) - spec->dmabuf;
        wanted[QUOTA_PINNED_BYTES] += spec->shared || spec->dmabuf ? spec->size : 0;
    }
    int status = 0;
    for (unsigned quota = 0; quota < QUOTA_COUNT && status == 0; quota++)
        status = tenant_afford(call->client->tenant, quota, wanted[quota], failure);
    return status;
}

static bool add_entry(struct registration *registration, const Ctl__RegionSpec *spec, size_t *next_fd)
{
    struct region *region = region_new(registration->client->node, spec->size);
    if (!region)
        return false;
    region->holds_descriptor = spec->shared || spec->file;
    region->holds_mapping = spec->shared;
    region->holds_dmabuf = spec->dmabuf;
    region->chunk_count = spec->export ? (uint32_t)spec->export->n_chunks : 0;
    region_set_owner(region, registration->client, spec->handle);
    region->gpu = spec->gpu;
    region->read_only = spec->read_only;
    region->misalignment = spec->misalignment % sizeof(uint64_t);
    if (*spec->why)
        add_reason(region, "", spec->why);
    registration->entries[registration->count++] =
        (struct entry){registration, spec, *next_fd, .region = region};
    *next_fd += count_fds(spec);
    return true;
}

void call_register(const struct call *call)
{
    struct client *client = call->client;
    const Ctl__Register *add = call->body->add;
    struct failure refusal;
    if (check_specs(call, &refusal) < 0 || check_tenant(call, &refusal) < 0) {
        reply_failure(client, call->serial, &refusal);
        return;
    }
    struct registration *registration =
        calloc(1, sizeof(*registration) + add->n_regions * sizeof(struct entry));
    if (!registration) {
        reply_cause(client, call->serial, CAUSE_NO_MEMORY);
        return;
    }
    registration->client = client_ref(client);
    registration->serial = call->serial;
    registration->message = *call->message;
    *call->message = (struct message){0};
    task_init(&registration->continuing, after_imports);
    client->registering = true;

    size_t next_fd = 0;
    bool has_file = false;
    for (size_t i = 0; i < add->n_regions && !registration->failure.cause; i++) {
        has_file |= add->regions[i]->file;
        if (!add_entry(registration, add->regions[i], &next_fd))
            failure_set(&registration->failure, CAUSE_NO_MEMORY, "%s", cause_text(CAUSE_NO_MEMORY));
    }
    if (has_file)
        strand_start(&client->file_work, &registration->work, reach_all, import_all);
    else
        work_start(client->node, &registration->work, reach_all, import_all);
}
