#include "daemon/engine/transfer.h"

#include "daemon/control/client.h"
#include "daemon/engine/chunk.h"
#include "daemon/engine/flow.h"
#include "daemon/peers/link.h"

/* How long a transfer that is ending waits for its peer before it breaks the connection or stops asking. */
#define PATIENCE (500 * MILLISECOND)

static void release_side(struct side *side)
{
    region_unref(side->region);
    handle_unref(side->handle);
    free(side->encoded);
}

static void leave_flow(struct transfer *transfer)
{
    list_remove(&transfer->in_flow);
    if (transfer->flow)
        flow_put(transfer->flow);
    transfer->flow = NULL;
}

static void finish(struct transfer *transfer)
{
    struct client *client = transfer->client;
    if (!transfer->reported)
        transfer_report(transfer);
    timer_clear(client->node, &transfer->timer);
    waiter_cancel(&transfer->waiter);
    leave_flow(transfer);
    list_remove(&transfer->in_node);
    release_side(&transfer->src);
    release_side(&transfer->dst);
    release_side(&transfer->word);
    free(transfer->batch);
    free(transfer);
    client_unref(client);
}

static void begin(struct transfer *transfer)
{
    struct node *node = transfer->client->node;
    enum cause cause = transfer_admit(transfer);
    if (cause == CAUSE_RETRY) {
        engine_wait(node, &transfer->waiter);
    } else if (cause) {
        transfer_abort(transfer, cause);
    } else if (transfer->request.op == RING_CLOSE_LEASE) {
        finish(transfer);
    } else {
        transfer->unknown = false; /* the lane is up, so its earlier connections are fenced */
        flow_enqueue(transfer->flow, transfer);
    }
}

static void try_again(struct waiter *waiter)
{
    begin(container_of(waiter, struct transfer, waiter));
}

static void rewind_and_begin(struct transfer *transfer)
{
    transfer->client->node->counters.retries++;
    transfer->next = MIN(transfer->next, transfer->missing);
    transfer->missing = UINT64_MAX;
    transfer->interrupted = false;
    leave_flow(transfer);
    begin(transfer);
}

static void advance_ending(struct transfer *transfer)
{
    if (list_empty(&transfer->chunks))
        finish(transfer);
    else if (!transfer->reported && !chunks_hold_report(transfer))
        transfer_report(transfer);
}

void transfer_advance(struct transfer *transfer)
{
    if (transfer->cause) {
        advance_ending(transfer);
        return;
    }
    if (transfer->interrupted)
        list_remove(&transfer->in_flow);
    if (!list_empty(&transfer->chunks))
        return;
    if (transfer->interrupted)
        rewind_and_begin(transfer);
    else if (transfer->next < transfer->request.size)
        flow_enqueue(transfer->flow, transfer);
    else if (transfer->word_pending)
        transfer_issue(transfer);
    else
        finish(transfer);
}

static enum cause start_next_chunk(struct transfer *transfer)
{
    static const uint8_t check_lease[] = {STEP_CHECK_LEASE, STEP_END};
    static const uint8_t word[] = {STEP_WORD, STEP_END};

    uint64_t left = transfer->request.size - transfer->next;
    if (!left || transfer->lease_pending) {
        list_remove(&transfer->in_flow);
        return chunk_start(transfer, left ? check_lease : word, 0);
    }
    uint64_t size = MIN(left, transfer->plan.chunk_bytes);
    size = extent_fit(extent_after(transfer->src.extent, transfer->next), size);
    size = extent_fit(extent_after(transfer->dst.extent, transfer->next), size);
    if (size == left)
        list_remove(&transfer->in_flow);
    return chunk_start(transfer, transfer->plan.steps, (uint32_t)size);
}

void transfer_issue(struct transfer *transfer)
{
    enum cause cause = transfer->checked ? CAUSE_NONE : transfer_check(transfer);
    if (!cause && transfer->next == transfer->request.size && !transfer->word_pending)
        finish(transfer);
    else if (cause || (cause = start_next_chunk(transfer)))
        transfer_abort(transfer, cause);
}

void transfer_abort(struct transfer *transfer, enum cause cause)
{
    if (transfer->cause)
        return;
    struct node *node = transfer->client->node;
    transfer->cause = cause;
    waiter_cancel(&transfer->waiter);
    list_remove(&transfer->in_flow);
    if (!list_empty(&transfer->chunks)) {
        chunks_withdraw(transfer);
        timer_set(node, &transfer->timer, node->now + PATIENCE);
    }
    advance_ending(transfer);
}

static void time_is_up(struct timer *timer)
{
    struct transfer *transfer = container_of(timer, struct transfer, timer);
    if (!transfer->cause) {
        transfer_abort(transfer, CAUSE_DEADLINE);
        return;
    }
    transfer->out_of_patience = true;
    chunks_break_connection(transfer);
    advance_ending(transfer);
}

void transfer_cancel(struct transfer *transfer, uint64_t id)
{
    bool found = !transfer->batch && transfer->request.id == id && transfer->request.op != RING_CLOSE_LEASE;
    for (uint32_t i = 0; transfer->batch && i < transfer->batch->count && !found; i++)
        if ((found = transfer->batch->ids[i] == id))
            transfer->batch->ids[i] |= RING_CANCEL;
    if (found)
        transfer_abort(transfer, CAUSE_CANCELLED);
}

static bool take_side(struct client *client, struct side *side, uint32_t number, uint64_t position)
{
    struct handle *handle = handle_find(&client->handles, number);
    if (!handle)
        return false;
    side->handle = handle_ref(handle);
    side->extent.position = position;
    handle->requests++;
    return true;
}

static bool take_sides(struct transfer *transfer)
{
    struct client *client = transfer->client;
    struct ring_request *request = &transfer->request;
    if (request->op != RING_COPY)
        request->size = 0;
    transfer->word_pending = request->op == RING_ATOMIC || (request->op == RING_COPY && request->word_kind);
    if (transfer->word_pending &&
        (!request->word_kind || request->word_kind > ATOMIC_COMPARE_SWAP ||
         !take_side(client, &transfer->word, request->word_handle, request->word_offset)))
        return false;
    if (request->op == RING_COPY)
        return take_side(client, &transfer->src, request->src, request->src_at) &&
               take_side(client, &transfer->dst, request->dst, request->dst_at);
    if (request->op == RING_WATCH)
        return take_side(client, &transfer->src, request->src, 0);
    return request->op == RING_ATOMIC || request->op == RING_CLOSE_LEASE;
}

void transfer_submit(struct client *client, const struct ring_request *request, struct batch *batch)
{
    struct node *node = client->node;
    struct transfer *transfer = malloc(sizeof(*transfer));
    if (!transfer) {
        intake_refuse(client, request, batch, CAUSE_NO_MEMORY);
        free(batch);
        return;
    }
    *transfer = (struct transfer){.client = client_ref(client),
                                  .request = *request,
                                  .batch = batch,
                                  .missing = UINT64_MAX,
                                  .started = node->now,
                                  .timer.fire = time_is_up};
    list_init(&transfer->in_flow);
    list_init(&transfer->chunks);
    waiter_init(&transfer->waiter, try_again);
    list_append(&node->transfers, &transfer->in_node);
    intake_track(client, transfer);

    bool can_expire = request->deadline && request->op != RING_CLOSE_LEASE;
    if (!take_sides(transfer) || request->priority >= PRIORITY_COUNT) {
        transfer_abort(transfer, CAUSE_INVALID);
    } else if (can_expire && request->deadline <= node->now) {
        transfer_abort(transfer, CAUSE_DEADLINE);
    } else {
        if (can_expire)
            timer_set(node, &transfer->timer, request->deadline);
        begin(transfer);
    }
}

static bool side_matches(const struct side *side, const struct transfer_match *match)
{
    const struct handle *handle = side->handle;
    if (!handle)
        return false;
    if (match->link && (!handle->grant || handle->grant->link != match->link))
        return false;
    if (match->lease_owner && (!side->region || side->region->client != match->lease_owner))
        return false;
    return (!match->handle || match->handle == handle) && (!match->grant || match->grant == handle->grant) &&
           (!match->lease || match->lease == side->lease);
}

static bool matches(const struct transfer *transfer, const struct transfer_match *match)
{
    if (match->client && match->client != transfer->client)
        return false;
    if (!match->handle && !match->grant && !match->lease && !match->link)
        return true;
    return side_matches(&transfer->src, match) || side_matches(&transfer->dst, match) ||
           side_matches(&transfer->word, match);
}

/* Ending a transfer frees no other, which these walks rely on: flows issue only at the end of a turn. */
void transfers_abort(struct node *node, const struct transfer_match *match, enum cause cause)
{
    list_for_each (struct transfer, transfer, &node->transfers, in_node)
        if (matches(transfer, match))
            transfer_abort(transfer, cause);
}

void transfers_interrupt(struct link *link)
{
    list_for_each (struct transfer, transfer, &link->node->transfers, in_node) {
        if (transfer->flow && !transfer->cause && matches(transfer, &(struct transfer_match){.link = link})) {
            transfer->interrupted = true;
            transfer_advance(transfer);
        }
    }
}
