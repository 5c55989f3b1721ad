/* Calls with plain pointers on a stream: messages, collectives, and those without buffers. */
#include <string.h>

#include "client-lib/streams/deferred.h"
#include "gpu-agent/work.h"

#define NOT_BOUNCED UINT64_MAX

struct berth {
    uint64_t offset; /* in the bounce */
    gpurdma_region
        *region; /* of a GPU buffer that stays in place; it is valid only while its handle names it */
    uint32_t handle;
};

/* The buffers' berths follow the ranges, and then come the arguments. */
struct saved_call {
    struct stream_call call;
    struct berth *berths;
    struct gpurdma_range ranges[];
};

static int start_call(struct deferred *deferred, const struct gpurdma_copy_opts *const *opts,
                      gpurdma_request *requests)
{
    struct saved_call *saved = deferred->payload;
    for (size_t i = 0; i < saved->call.buffer_count; i++)
        if (saved->berths[i].offset != NOT_BOUNCED)
            saved->ranges[i].address = (uint8_t *)deferred->bounce->region->address + saved->berths[i].offset;
    return saved->call.start(&saved->call, saved->ranges, opts[0], requests);
}

static bool call_uses(const struct deferred *deferred, const void *object)
{
    const struct saved_call *saved = deferred->payload;
    for (size_t i = 0; i < saved->call.buffer_count; i++)
        if (saved->berths[i].region == object)
            return true;
    return object == saved->call.object || object == saved->call.other_object;
}

static const struct deferred_kind call_kind = {start_call, call_uses, NULL};

static bool holds(struct gpurdma_range outer, struct gpurdma_range inner)
{
    return range_fits((uintptr_t)inner.address - (uintptr_t)outer.address, inner.size, outer.size);
}

/* With the mutex. The agent reaches every other region, which a NIC alone does not. */
static bool daemon_can_copy(const gpurdma_region *region, struct gpurdma_range range)
{
    return region && region->lendable && region->gpu_memory && !region_lost(region) &&
           (__atomic_load_n(&region->ways, __ATOMIC_RELAXED) & (WAY_IPC | WAY_STAGED)) == WAY_IPC &&
           holds((struct gpurdma_range){region->address, region->size}, range);
}

static bool stay_in_place(gpurdma_client *client, struct berth *berth, struct gpurdma_range range)
{
    pthread_mutex_lock(&client->mutex);
    for (uint32_t handle = 1; handle <= client->handles.highest && !berth->region; handle++)
        if (daemon_can_copy(handles_find(&client->handles, handle), range))
            *berth = (struct berth){NOT_BOUNCED, handles_find(&client->handles, handle), handle};
    pthread_mutex_unlock(&client->mutex);
    return berth->region;
}

/* A release first ends the lending and then takes the progress lock, so a lendable region outlasts that. */
static gpurdma_region *region_of_berth(gpurdma_client *client, const struct berth *berth)
{
    pthread_mutex_lock(&client->mutex);
    bool lives = handles_find(&client->handles, berth->handle) == berth->region && berth->region->lendable;
    pthread_mutex_unlock(&client->mutex);
    return lives ? berth->region : NULL;
}

gpurdma_region *streams_region_in_place(gpurdma_client *client, struct gpurdma_range range)
{
    if (!client->streams)
        return NULL;
    list_for_each (struct deferred, deferred, &client->streams->polled, polled) {
        const struct saved_call *saved = deferred->payload;
        if (deferred->kind != &call_kind || deferred->state > DEFERRED_RUNNING)
            continue;
        for (size_t i = 0; i < saved->call.buffer_count; i++)
            if (saved->berths[i].region && holds(saved->ranges[i], range))
                return region_of_berth(client, &saved->berths[i]);
    }
    return NULL;
}

static int bounce_if_on_gpu(struct deferred *deferred, const struct stream_buffer *buffers, size_t index)
{
    struct saved_call *saved = deferred->payload;
    const struct stream_buffer *buffer = &buffers[index];
    struct gpu_pointer pointer = {0};
    struct failure failure;
    if (deferred->on_stream && buffer->size && gpu_pointer_query(buffer->address, &pointer, &failure) < 0)
        return fail_with(&failure);
    if (!pointer.on_gpu || (buffer->may_stay && stay_in_place(deferred->streams->client,
                                                              &saved->berths[index], saved->ranges[index])))
        return 0;
    uint64_t skip = (uintptr_t)buffer->address - (uintptr_t)buffers->address;
    bool is_within_first =
        saved->berths[0].offset != NOT_BOUNCED && range_fits(skip, buffer->size, buffers->size);
    saved->berths[index].offset =
        is_within_first ? saved->berths[0].offset + skip : deferred_reserve(deferred, buffer->size);
    return deferred_add_transfer(deferred,
                                 (struct gpu_transfer){buffer->address, saved->berths[index].offset,
                                                       buffer->size, buffer->read, buffer->written});
}

int call_on_stream(gpurdma_client *client, const struct stream_call *call,
                   const struct gpurdma_copy_opts *opts, gpurdma_request *request)
{
    struct deferred *deferred;
    size_t count = call->buffer_count;
    size_t bytes = sizeof(struct saved_call) + count * (sizeof(struct gpurdma_range) + sizeof(struct berth));
    int status = deferred_new(client, &call_kind, bytes + call->argument_bytes, &opts, 1, &deferred);
    if (status < 0)
        return status;
    struct saved_call *saved = deferred->payload;
    saved->call = *call;
    saved->call.buffers = NULL;
    saved->call.arguments = memcpy((char *)saved + bytes, call->arguments, call->argument_bytes);
    saved->berths = (struct berth *)(saved->ranges + count);
    deferred->abandon = call->abandon;
    deferred->ordered_by = call->abandon ? call->object : NULL;
    status = deferred_refuse_capture(deferred);
    if (status == 0 && (deferred->parts->opts.signal || deferred->parts->opts.message))
        status = fail(-EINVAL,
                      "only a copy can carry a signal or a message; follow this request with an empty copy");
    for (size_t i = 0; i < count && status == 0; i++) {
        saved->ranges[i] = (struct gpurdma_range){call->buffers[i].address, call->buffers[i].size};
        saved->berths[i].offset = NOT_BOUNCED;
        status = bounce_if_on_gpu(deferred, call->buffers, i);
    }
    return deferred_submit(deferred, status, request);
}
