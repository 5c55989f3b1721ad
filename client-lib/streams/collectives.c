/* Collectives on a stream, and those that have to wait behind one. */
#include <stdlib.h>

#include "client-lib/groups/group.h"
#include "client-lib/streams/streams.h"

/* The buffers are the output and the input, the larger first. Those of an alltoallv are its blocks, so that
 * the gaps between them are left alone. */
struct saved_collective {
    struct collective_call call;
    struct gpurdma_algorithm forced; /* at the time of the call */
    bool is_varying;
};

static size_t output_index(const struct collective_call *call)
{
    return call->input_bytes > call->output_bytes;
}

static uint8_t *place_blocks(const struct gpurdma_range *buffers, size_t count, struct span *blocks,
                             uint64_t *extent)
{
    uintptr_t base = UINTPTR_MAX;
    for (size_t i = 0; i < count; i++)
        if (buffers[i].size)
            base = MIN(base, (uintptr_t)buffers[i].address);
    *extent = 0;
    for (size_t i = 0; i < count; i++) {
        blocks[i] =
            (struct span){buffers[i].size ? (uintptr_t)buffers[i].address - base : 0, buffers[i].size};
        *extent = MAX(*extent, blocks[i].offset + blocks[i].bytes);
    }
    return *extent ? (uint8_t *)base : NULL;
}

static int start_collective(const struct stream_call *stream_call, const struct gpurdma_range *buffers,
                            const struct gpurdma_copy_opts *opts, gpurdma_request *request)
{
    const struct saved_collective *saved = stream_call->arguments;
    gpurdma_group *group = stream_call->object;
    struct collective_call call = saved->call;
    size_t ranks = group->size;
    if (saved->is_varying) {
        if (!(call.blocks = calloc(2 * ranks, sizeof(struct span))))
            return fail_memory();
        call.output = place_blocks(buffers, ranks, call.blocks, &call.output_bytes);
        call.input = place_blocks(call.in_place ? buffers : buffers + ranks, ranks, call.blocks + ranks,
                                  &call.input_bytes);
    } else {
        call.output = buffers[output_index(&call)].address;
        call.input = buffers[!output_index(&call)].address;
    }
    struct gpurdma_algorithm forced = group->forced;
    group->forced = saved->forced;
    int status = group_submit(group, &call, opts, request);
    group->forced = forced;
    if (status < 0)
        free(call.blocks);
    return status;
}

static void abandon_collective(void *group)
{
    gpurdma_group_abort(group);
}

static size_t list_buffers(const struct collective_call *call, size_t ranks, struct stream_buffer *buffers)
{
    uint8_t *input = (uint8_t *)call->input;
    if (!call->blocks) {
        buffers[output_index(call)] =
            (struct stream_buffer){call->output, call->output_bytes, .written = true};
        buffers[!output_index(call)] = (struct stream_buffer){input, call->input_bytes, .read = true};
        return 2;
    }
    for (size_t i = 0; i < ranks; i++) {
        struct span to = call->blocks[i], from = call->blocks[ranks + i];
        buffers[i] = (struct stream_buffer){to.bytes ? call->output + to.offset : NULL, to.bytes,
                                            .read = call->in_place, .written = true};
        buffers[ranks + i] =
            (struct stream_buffer){from.bytes ? input + from.offset : NULL, from.bytes, .read = true};
    }
    return call->in_place ? ranks : 2 * ranks;
}

int collective_on_stream(gpurdma_group *group, const struct collective_call *call,
                         const struct gpurdma_copy_opts *opts, gpurdma_request *request)
{
    progress_lock(group->progress);
    struct saved_collective saved = {*call, group->forced, call->blocks != NULL};
    int status = group_check_usable(group);
    progress_unlock(group->progress);
    if (status < 0)
        return status;
    struct stream_buffer *buffers = calloc(call->blocks ? 2 * (size_t)group->size : 2, sizeof(*buffers));
    if (!buffers)
        return fail_memory();
    saved.call.blocks = NULL;
    struct stream_call later = {.start = start_collective,
                                .abandon = abandon_collective,
                                .object = group,
                                .arguments = &saved,
                                .argument_bytes = sizeof(saved),
                                .buffers = buffers,
                                .buffer_count = list_buffers(call, group->size, buffers)};
    status = call_on_stream(group->client, &later, opts, request);
    free(buffers);
    if (status == 0)
        free(call->blocks);
    return status;
}
