/* Where transfers come from: a ring's request, or an order of the daemon's own. */
#include "daemon/control/client.h"
#include "daemon/engine/spread.h"

static enum cause take_numbered(struct client *client, struct side *side, uint32_t number, uint64_t position)
{
    struct handle *handle = handle_find(&client->handles, number);
    if (handle)
        side_take(side, handle, (struct extent){NULL, position}, NULL);
    return handle ? CAUSE_NONE : CAUSE_INVALID;
}

static enum cause take_copy_sides(struct transfer *transfer)
{
    struct client *client = transfer->client;
    const struct ring_request *request = &transfer->request;
    enum cause cause = request->flags & RING_SRC_SECTIONS
                           ? side_take_sections(&transfer->src, client, request->src_at,
                                                request->src_layout_bytes, request->size)
                           : take_numbered(client, &transfer->src, request->src, request->src_at);
    if (cause)
        return cause;
    return request->flags & RING_DST_SECTIONS
               ? side_take_sections(&transfer->dst, client, request->dst_at, request->dst_layout_bytes,
                                    request->size)
               : take_numbered(client, &transfer->dst, request->dst, request->dst_at);
}

static enum cause take_sides(struct transfer *transfer)
{
    struct client *client = transfer->client;
    struct ring_request *request = &transfer->request;
    if (request->op != RING_COPY)
        request->size = 0;
    transfer->word_pending = request->op == RING_ATOMIC || (request->op == RING_COPY && request->word_kind);
    if (request->priority >= PRIORITY_COUNT)
        return CAUSE_INVALID;
    if (transfer->word_pending &&
        (!request->word_kind || request->word_kind > ATOMIC_COMPARE_SWAP ||
         take_numbered(client, &transfer->word, request->word_handle, request->word_offset)))
        return CAUSE_INVALID;
    if (request->op == RING_COPY)
        return take_copy_sides(transfer);
    if (request->op == RING_WATCH)
        return take_numbered(client, &transfer->src, request->src, 0);
    return request->op == RING_ATOMIC || request->op == RING_CLOSE_LEASE ? CAUSE_NONE : CAUSE_INVALID;
}

void transfer_submit(struct client *client, const struct ring_request *request, struct batch *batch,
                     struct spread *spread)
{
    struct transfer *transfer = transfer_new(client, request);
    if (!transfer) {
        intake_refuse(client, request, batch, CAUSE_NO_MEMORY);
        free(batch);
        return;
    }
    transfer->batch = batch;
    intake_track(client, transfer);
    enum cause cause = take_sides(transfer);
    if (batch) {
        transfer->src.extent = (struct extent){batch->src, 0};
        transfer->dst.extent = (struct extent){batch->dst, 0};
    }
    if (spread)
        spread_add(spread, transfer);
    transfer_begin(transfer, cause);
}

/* Without memory it ends the errand, and returns NULL. */
static struct transfer *errand_begin(struct client *client, const struct ring_request *request,
                                     struct errand *errand)
{
    struct transfer *transfer = transfer_new(client, request);
    if (!transfer) {
        errand->done(errand, &(struct ring_result){.cause = CAUSE_NO_MEMORY});
        return NULL;
    }
    transfer->parent = errand;
    return errand->transfer = transfer;
}

void transfer_run(struct client *client, const struct order *order, struct errand *errand)
{
    struct buffer riders = order->riders;
    struct transfer *transfer = errand_begin(client, &order->request, errand);
    if (!transfer) {
        buffer_free(&riders);
        return;
    }
    transfer->request.op = RING_COPY;
    transfer->request.src_layout_bytes = transfer->request.dst_layout_bytes = 0;
    transfer->streaming = order->streaming;
    transfer->riders = riders;
    transfer->epoch = order->epoch;
    side_take(&transfer->src, order->src.handle, order->src.extent, order->src.blob);
    side_take(&transfer->dst, order->dst.handle, order->dst.extent, order->dst.blob);
    if (order->spread)
        spread_add(order->spread, transfer);
    transfer_begin(transfer, CAUSE_NONE);
}

void transfer_watch(struct client *client, struct handle *handle, struct errand *errand)
{
    struct transfer *transfer = errand_begin(client, &(struct ring_request){.op = RING_WATCH}, errand);
    if (!transfer)
        return;
    side_take(&transfer->src, handle, (struct extent){0}, NULL);
    transfer_begin(transfer, CAUSE_NONE);
}

void transfer_signal(struct client *client, const struct ring_request *request, struct handle *word,
                     struct handle *own, struct errand *errand)
{
    struct transfer *transfer = errand_begin(client, request, errand);
    if (!transfer)
        return;
    transfer->word_pending = true;
    side_take(&transfer->src, own, (struct extent){0}, NULL);
    side_take(&transfer->dst, own, (struct extent){0}, NULL);
    side_take(&transfer->word, word, (struct extent){NULL, request->word_offset}, NULL);
    transfer_begin(transfer, CAUSE_NONE);
}
