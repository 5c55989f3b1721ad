/* Calls with plain pointers on a stream: messages, collectives, and those without buffers. */
#include <string.h>

#include "client-lib/streams/deferred.h"
#include "gpu-agent/work.h"

#define NOT_BOUNCED UINT64_MAX

/* The buffers' offsets in the bounce follow the ranges, and then come the arguments. */
struct saved_call {
    struct stream_call call;
    uint64_t *offsets;
    struct gpurdma_range ranges[];
};

static int start_call(struct deferred *deferred, const struct gpurdma_copy_opts *const *opts,
                      gpurdma_request *requests)
{
    struct saved_call *saved = deferred->payload;
    for (size_t i = 0; i < saved->call.buffer_count; i++)
        if (saved->offsets[i] != NOT_BOUNCED)
            saved->ranges[i].address = (uint8_t *)deferred->bounce->region->address + saved->offsets[i];
    return saved->call.start(&saved->call, saved->ranges, opts[0], requests);
}

static bool call_uses(const struct deferred *deferred, const void *object)
{
    const struct saved_call *saved = deferred->payload;
    return object == saved->call.object || object == saved->call.other_object;
}

static const struct deferred_kind call_kind = {start_call, call_uses, NULL};

static int bounce_if_on_gpu(struct deferred *deferred, const struct stream_buffer *buffers, size_t index)
{
    struct saved_call *saved = deferred->payload;
    const struct stream_buffer *buffer = &buffers[index];
    struct gpu_pointer pointer = {0};
    struct failure failure;
    if (deferred->on_stream && buffer->size && gpu_pointer_query(buffer->address, &pointer, &failure) < 0)
        return fail_with(&failure);
    if (!pointer.on_gpu)
        return 0;
    uint64_t skip = (uintptr_t)buffer->address - (uintptr_t)buffers->address;
    bool is_within_first = saved->offsets[0] != NOT_BOUNCED && range_fits(skip, buffer->size, buffers->size);
    saved->offsets[index] =
        is_within_first ? saved->offsets[0] + skip : deferred_reserve(deferred, buffer->size);
    return deferred_add_transfer(deferred,
                                 (struct gpu_transfer){buffer->address, saved->offsets[index], buffer->size,
                                                       buffer->read, buffer->written});
}

int call_on_stream(gpurdma_client *client, const struct stream_call *call,
                   const struct gpurdma_copy_opts *opts, gpurdma_request *request)
{
    struct deferred *deferred;
    size_t count = call->buffer_count;
    size_t bytes = sizeof(struct saved_call) + count * (sizeof(struct gpurdma_range) + sizeof(uint64_t));
    int status = deferred_new(client, &call_kind, bytes + call->argument_bytes, &opts, 1, &deferred);
    if (status < 0)
        return status;
    struct saved_call *saved = deferred->payload;
    saved->call = *call;
    saved->call.buffers = NULL;
    saved->call.arguments = memcpy((char *)saved + bytes, call->arguments, call->argument_bytes);
    saved->offsets = (uint64_t *)(saved->ranges + count);
    deferred->abandon = call->abandon;
    deferred->ordered_by = call->abandon ? call->object : NULL;
    status = deferred_refuse_capture(deferred);
    if (status == 0 && (deferred->parts->opts.signal || deferred->parts->opts.message))
        status = fail(-EINVAL,
                      "only a copy can carry a signal or a message; follow this request with an empty copy");
    for (size_t i = 0; i < count && status == 0; i++) {
        saved->ranges[i] = (struct gpurdma_range){call->buffers[i].address, call->buffers[i].size};
        saved->offsets[i] = NOT_BOUNCED;
        status = bounce_if_on_gpu(deferred, call->buffers, i);
    }
    return deferred_submit(deferred, status, request);
}
