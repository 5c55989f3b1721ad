#include "daemon/engine/transfer.h"

#include "daemon/control/client.h"
#include "daemon/engine/chunk.h"
#include "daemon/engine/flow.h"
#include "daemon/engine/spread.h"
#include "daemon/peers/link.h"

/* How long a transfer that is ending waits for its peer before it breaks the connection or stops asking. */
#define PATIENCE (500 * MILLISECOND)
#define FENCE_PATIENCE (250 * MILLISECOND) /* after that, for the word that the peer has broken it too */
#define STREAMING_BYTES (8 * MIB)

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
    index_remove(transfer);
    task_cancel(&transfer->aborting);
    if (transfer->spread)
        spread_leave(transfer);
    side_free(&transfer->src);
    side_free(&transfer->dst);
    side_free(&transfer->word);
    buffer_free(&transfer->riders);
    free(transfer->batch);
    free(transfer);
    client_unref(client);
}

/* It waits for nothing but to be aborted or interrupted, so it need not look at every change. */
static bool is_standing_watch(const struct transfer *transfer)
{
    const struct grant *grant = side_grant(&transfer->src);
    return transfer->request.op == RING_WATCH && grant && grant->members;
}

static void begin(struct transfer *transfer)
{
    struct node *node = transfer->client->node;
    enum cause cause = transfer_admit(transfer);
    if (cause == CAUSE_RETRY) {
        if (!is_standing_watch(transfer))
            engine_wait(node, &transfer->waiter);
    } else if (cause) {
        transfer_abort(transfer, cause);
    } else if (transfer->request.op == RING_CLOSE_LEASE) {
        finish(transfer);
    } else if (transfer->spread) {
        spread_start(transfer);
    } else {
        /* Its lost chunks have been fenced and swept; but not what a relay has failed to deliver. */
        transfer->unknown &= buffer_size(&transfer->riders) != 0;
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

void transfer_resume(struct transfer *transfer)
{
    if (transfer->word_pending)
        begin(transfer);
    else
        finish(transfer);
}

static void advance_ending(struct transfer *transfer)
{
    if (transfer->epoch) /* a sweep may be waiting for its chunks */
        engine_changed(transfer->client->node);
    if (transfer->spread && spread_holds_report(transfer))
        return;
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
    else if (transfer->sync_pending || transfer->word_pending)
        transfer_issue(transfer);
    else
        finish(transfer);
}

static enum cause start_next_chunk(struct transfer *transfer)
{
    static const uint8_t check_lease[] = {STEP_CHECK_LEASE, STEP_END};
    static const uint8_t sync[] = {STEP_SYNC, STEP_END};
    static const uint8_t word[] = {STEP_WORD, STEP_END};

    uint64_t left = transfer->request.size - transfer->next;
    if (!left || transfer->lease_pending) {
        list_remove(&transfer->in_flow);
        return chunk_start(transfer, left ? check_lease : transfer->sync_pending ? sync : word, 0);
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
    if (cause == CAUSE_RETRY)
        rewind_and_begin(transfer);
    else if (!cause && transfer->next == transfer->request.size && !transfer->sync_pending &&
             !transfer->word_pending)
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
    if (transfer->spread)
        spread_withdraw(transfer);
    if (transfer->spread || !list_empty(&transfer->chunks)) {
        chunks_withdraw(transfer);
        timer_set(node, &transfer->timer, node->now + PATIENCE);
    }
    advance_ending(transfer);
}

static void abort_now(struct task *task)
{
    transfer_abort(container_of(task, struct transfer, aborting), CAUSE_CANCELLED);
}

void transfer_abort_soon(struct transfer *transfer)
{
    engine_defer(transfer->client->node, &transfer->aborting);
}

static void time_is_up(struct timer *timer)
{
    struct transfer *transfer = container_of(timer, struct transfer, timer);
    struct node *node = transfer->client->node;
    if (!transfer->cause) {
        transfer_abort(transfer, CAUSE_DEADLINE);
    } else if (transfer->out_of_patience) {
        transfer->fence_overdue = true;
        engine_changed(node);
    } else {
        transfer->out_of_patience = true;
        timer_set(node, timer, node->now + FENCE_PATIENCE);
        chunks_break_connection(transfer);
        advance_ending(transfer);
    }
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

struct transfer *transfer_new(struct client *client, const struct ring_request *request)
{
    struct node *node = client->node;
    struct transfer *transfer = malloc(sizeof(*transfer));
    if (!transfer)
        return NULL;
    *transfer = (struct transfer){.client = client_ref(client),
                                  .request = *request,
                                  .missing = UINT64_MAX,
                                  .started = node->now,
                                  .streaming = request->size >= STREAMING_BYTES,
                                  .timer.fire = time_is_up};
    list_init(&transfer->in_flow);
    list_init(&transfer->chunks);
    waiter_init(&transfer->waiter, try_again);
    task_init(&transfer->aborting, abort_now);
    list_append(&node->transfers, &transfer->in_node);
    return transfer;
}

void transfer_begin(struct transfer *transfer, enum cause refusal)
{
    struct node *node = transfer->client->node;
    uint64_t deadline = transfer->request.op == RING_CLOSE_LEASE ? 0 : transfer->request.deadline;
    index_add(&node->index, transfer);
    if (refusal || (deadline && deadline <= node->now)) {
        transfer_abort(transfer, refusal ? refusal : CAUSE_DEADLINE);
        return;
    }
    if (deadline)
        timer_set(node, &transfer->timer, deadline);
    begin(transfer);
}

static bool handle_matches(const struct handle *handle, const struct transfer_match *match)
{
    return (!match->link || (handle->grant && handle->grant->link == match->link)) &&
           (!match->handle || match->handle == handle) && (!match->grant || match->grant == handle->grant);
}

/* A lease is looked for in a spanned side's first region only. In the others, the parts that it stops tell.
 */
static bool side_matches(const struct side *side, const struct transfer_match *match)
{
    if (match->lease)
        return match->lease == side->lease && handle_matches(side->handle, match) &&
               (!match->lease_owner || side->region->client == match->lease_owner);
    struct handle *const *handles;
    for (uint32_t i = side_handles(side, &handles); i-- > 0;)
        if (handle_matches(handles[i], match))
            return true;
    return false;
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
static void abort_among(struct list *list, size_t offset, const struct transfer_match *match,
                        enum cause cause)
{
    for (struct list *at = list->next, *next; at != list; at = next) {
        struct transfer *transfer = (struct transfer *)((char *)at - offset);
        next = at->next;
        if (matches(transfer, match))
            transfer_abort(transfer, cause);
    }
}

void transfers_abort(struct node *node, const struct transfer_match *match, enum cause cause)
{
    struct transfer_index *index = &node->index;
    bool attached = match->handle && !match->handle->own;
    if (match->lease) {
        abort_among(index_of_lease(index, match->lease), offsetof(struct transfer, by_lease), match, cause);
    } else if (match->grant || attached) {
        struct list *bucket = index_of_grant(index, attached ? &match->handle->grant_id : &match->grant->id);
        abort_among(bucket, offsetof(struct transfer, by_grant), match, cause);
        abort_among(&index->wide, offsetof(struct transfer, by_grant), match, cause);
    } else if (match->client) {
        abort_among(&match->client->transfers, offsetof(struct transfer, in_client), match, cause);
    } else {
        abort_among(&node->transfers, offsetof(struct transfer, in_node), match, cause);
    }
}

void transfers_interrupt(struct link *link)
{
    list_for_each (struct transfer, transfer, &link->node->transfers, in_node) {
        if (transfer->cause || !matches(transfer, &(struct transfer_match){.link = link}))
            continue;
        if (transfer->request.op == RING_WATCH) {
            engine_wait(link->node, &transfer->waiter);
        } else if (transfer->flow) {
            transfer->interrupted = true;
            transfer_advance(transfer);
        }
    }
}
