/* Sends and receives on a stream. */
#include <stdlib.h>

#include "client-lib/messages/thresholds.h"
#include "client-lib/streams/streams.h"

static int start_message(const struct stream_call *call, const struct gpurdma_range *buffers,
                         const struct gpurdma_copy_opts *opts, gpurdma_request *request)
{
    const struct stream_message *message = call->arguments;
    size_t count = call->buffer_count;
    switch (message->kind) {
    case STREAM_SEND:
        return gpurdma_sendv(call->object, message->peer, message->tag, buffers, count, opts, request);
    case STREAM_RECV:
        return gpurdma_recvv(call->object, message->peer, message->tag, message->mask, buffers, count, opts,
                             request);
    case STREAM_RECV_CLAIMED:
        return gpurdma_recv_claimed(call->object, message->tag, buffers, count, opts, request);
    case STREAM_GROUP_SEND:
        return gpurdma_group_send(call->object, (int)message->peer, message->tag, buffers->address,
                                  buffers->size, opts, request);
    default:
        return gpurdma_group_recv(call->object, (int)message->peer, message->tag, message->mask,
                                  buffers->address, buffers->size, opts, request);
    }
}

static int check_message(struct stream_message message, const struct gpurdma_range *buffers, size_t count)
{
    struct gpurdma_address unused;
    if (count && !buffers)
        return fail_null("buffers");
    if (count > GPURDMA_PIECES_MAX)
        return fail(-E2BIG, "a message can have %d buffers, not %zu; split it into several",
                    GPURDMA_PIECES_MAX, count);
    for (size_t i = 0; i < count; i++)
        if (buffers[i].size && !buffers[i].address)
            return fail(-EINVAL, "a buffer of %zu bytes is NULL; pass a valid one", buffers[i].size);
    bool names_peer =
        message.kind == STREAM_SEND || (message.kind == STREAM_RECV && message.peer != GPURDMA_ANY_PEER);
    return names_peer ? gpurdma_peer_address(message.object, message.peer, &unused) : 0;
}

/* A receive's buffers are read too, since a shorter message leaves the rest as it was. For small ones,
 * the stream's own copies are quicker than the daemon's. */
int message_on_stream(gpurdma_client *client, struct stream_message message,
                      const struct gpurdma_range *buffers, size_t count, const struct gpurdma_copy_opts *opts,
                      gpurdma_request *request)
{
    int status = check_message(message, buffers, count);
    if (status < 0)
        return status;
    struct stream_buffer *used = calloc(MAX(count, 1), sizeof(*used));
    if (!used)
        return fail_memory();
    bool receives = message.kind != STREAM_SEND && message.kind != STREAM_GROUP_SEND;
    for (size_t i = 0; i < count; i++)
        used[i] = (struct stream_buffer){buffers[i].address, buffers[i].size, true, receives,
                                         buffers[i].size >= GPU_COPY_MIN};
    struct stream_call call = {.start = start_message,
                               .object = message.object,
                               .arguments = &message,
                               .argument_bytes = sizeof(message),
                               .buffers = used,
                               .buffer_count = count};
    status = call_on_stream(client, &call, opts, request);
    free(used);
    return status;
}
