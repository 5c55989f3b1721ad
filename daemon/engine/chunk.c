/* A chunk's life: its start, the end of each step, and a new beginning after a lost connection. */
#include "daemon/engine/chunk.h"

#include <errno.h>

#include "daemon/control/client.h"
#include "daemon/engine/flow.h"
#include "daemon/engine/trace.h"
#include "daemon/peers/link.h"
#include "daemon/remote/sweep.h"
#include "proto/bounce.h"

/* What a chunk takes of its flow's budget. A flow leaves some of a client's bounce slots to the others. */
#define BOUNCE_COST (FLOW_BUDGET / (BOUNCE_SLOTS * 3 / 8) + 1)
#define POOL_COST (FLOW_BUDGET / 8)
#define CHUNKS_OF_FULL_SIZE 8

void chunk_drop_window(struct chunk *chunk)
{
    if (chunk->op.window.id)
        lane_drop_window(chunk->op.lane, &chunk->op.window);
}

static void release_source(struct chunk *chunk)
{
    claim_release(&chunk->src_slot);
    loan_end(chunk_node(chunk), &chunk->op.loan);
}

static void release_staging(struct chunk *chunk)
{
    release_source(chunk);
    claim_release(&chunk->dst_slot);
    chunk_drop_window(chunk);
}

void chunk_leave_queue(struct chunk *chunk, bool crossed)
{
    if (chunk->queued)
        stripe_dequeue(chunk->lane, chunk->op.size, crossed);
    chunk->queued = false;
}

/* Chunks that carry bytes to or from a peer have a lane for as long as they may need it. */
static bool take_lane(struct chunk *chunk)
{
    const struct transfer *transfer = chunk->transfer;
    const struct lane *planned = transfer->lane;
    const struct region *own = transfer->src.region->remote ? transfer->dst.region : transfer->src.region;
    chunk->lane =
        stripe_begin(planned->link, planned->channel, chunk->op.priority, chunk->op.size, &own->home);
    chunk->queued = chunk->lane;
    if (*transfer->plan.steps == STEP_FORWARD)
        chunk_leave_queue(chunk, false);
    return chunk->lane;
}

static void leave_lane(struct chunk *chunk)
{
    chunk_leave_queue(chunk, false);
    if (chunk->lane)
        stripe_end(chunk->lane, chunk->op.size);
    chunk->lane = NULL;
}

/* None of its bytes is on its way, so the other chunks are not concerned. */
static void start_again(struct chunk *chunk)
{
    release_staging(chunk);
    chunk->emptied = false;
    chunk->step = chunk->transfer->plan.steps;
    chunk_take_step(chunk);
}

static void end_chunk(struct chunk *chunk, enum cause cause)
{
    struct transfer *transfer = chunk->transfer;
    release_staging(chunk);
    leave_lane(chunk);
    if (cause && chunk->op.size)
        transfer->missing = MIN(transfer->missing, chunk->position);
    flow_refund(transfer->flow, transfer->request.priority, chunk->cost, !cause);
    list_remove(&chunk->in_transfer);
    buffer_free(&chunk->forwarding);
    free(chunk);

    transfer->interrupted |= cause == CAUSE_RETRY;
    if (cause && cause != CAUSE_RETRY && !transfer->cause)
        transfer_abort(transfer, cause);
    else
        transfer_advance(transfer);
}

static void note_success(struct chunk *chunk)
{
    struct transfer *transfer = chunk->transfer;
    if (*chunk->step == STEP_CHECK_LEASE) {
        transfer->lease_pending = false;
    } else if (*chunk->step == STEP_WORD) {
        transfer->word_pending = false;
        transfer->answer = transfer->request.op == RING_ATOMIC ? chunk->op.word.previous : 0;
    } else if (*chunk->step == STEP_SYNC) {
        transfer->sync_pending = false;
    } else if (*chunk->step == STEP_FORWARD) {
        transfer->plan.path = (uint32_t)chunk->op.word.previous;
    } else if (chunk->op.kind == OP_RELAY) {
        transfer->answer = chunk->op.word.previous;
        transfer->unknown |= chunk->op.may_land;
    } else if (*chunk->step == STEP_MOVE) {
        chunk_leave_queue(chunk, true);
        release_source(chunk);
        if (transfer->src.region->remote)
            chunk_drop_window(chunk);
    }
    if (chunk->op.size && (transfer->plan.before || transfer->plan.after))
        trace_step(chunk);
}

/* Whether the op went out and its answer never came. */
static bool went_unanswered(const struct chunk *chunk)
{
    const struct op *op = &chunk->op;
    if (*chunk->step == STEP_WORD)
        return op->word.serial;
    if (*chunk->step == STEP_FORWARD)
        return op->cause == CAUSE_RETRY || op->may_land || cause_status(op->cause) == -EHOSTUNREACH;
    bool writes_region = *chunk->step == STEP_COMMIT ||
                         (*chunk->step == STEP_MOVE && op->kind == OP_WRITE && !chunk->transfer->plan.after);
    return writes_region && op->cause == CAUSE_RETRY;
}

/* A transfer that is ending waits only if somebody is left to care, and for long only if the peer has some
 * other way to answer. */
static bool awaits_fence(const struct chunk *chunk)
{
    const struct transfer *transfer = chunk->transfer;
    const struct lane *lane = chunk->lane;
    if (!chunk->unanswered || !lane->unfenced)
        return false;
    return !transfer->cause ||
           (transfer->cause != CAUSE_RETRY && !transfer->client->closing &&
            (!transfer->fence_overdue || link_has_spare(lane->link, CHANNEL_TCP | CHANNEL_VERBS)));
}

/* What a forwarding peer has passed on is beyond the fence, and left to the transfer; a relay's, to the
 * spread. */
static bool may_change_lane(const struct chunk *chunk)
{
    const struct transfer *transfer = chunk->transfer;
    return !transfer->cause && !transfer->interrupted && !chunk_is_relayed(chunk) &&
           *transfer->plan.steps != STEP_FORWARD;
}

static void go_on_after_loss(struct waiter *waiter)
{
    struct chunk *chunk = container_of(waiter, struct chunk, fence_waiter);
    if (awaits_fence(chunk)) {
        engine_wait(chunk_node(chunk), waiter);
        return;
    }
    bool may_land = chunk->unanswered && (!chunk->lane->fence_held || chunk_is_relayed(chunk));
    leave_lane(chunk);
    if (may_change_lane(chunk) && take_lane(chunk)) {
        chunk_node(chunk)->counters.retries++;
        start_again(chunk);
    } else {
        chunk->transfer->unknown |= may_land;
        end_chunk(chunk, chunk->unanswered && chunk_is_relayed(chunk) ? CAUSE_UNREACHABLE : CAUSE_RETRY);
    }
}

static bool has_lost_connection(const struct chunk *chunk)
{
    enum step step = *chunk->step;
    return chunk->op.cause == CAUSE_RETRY && chunk->lane &&
           (step == STEP_OPEN_SOURCE_WINDOW || step == STEP_OPEN_DESTINATION_WINDOW || step == STEP_MOVE ||
            step == STEP_COMMIT || step == STEP_FORWARD);
}

static void sweep_destination(struct chunk *chunk)
{
    chunk->transfer->handed_on = true;
    sweep_ask(side_grant(&chunk->transfer->dst), chunk->epoch);
}

static void survive_loss(struct chunk *chunk)
{
    static const uint8_t await_fence[] = {STEP_AWAIT_FENCE};
    chunk->unanswered = went_unanswered(chunk);
    if (chunk->unanswered && *chunk->step != STEP_MOVE && !chunk_is_relayed(chunk))
        sweep_destination(chunk);
    chunk->step = await_fence;
    release_staging(chunk);
    waiter_init(&chunk->fence_waiter, go_on_after_loss);
    go_on_after_loss(&chunk->fence_waiter);
}

static void step_done(struct op *op)
{
    struct chunk *chunk = container_of(op, struct chunk, op);
    struct transfer *transfer = chunk->transfer;
    pass_leave(&chunk->src_pass);
    pass_leave(&chunk->dst_pass);
    if (has_lost_connection(chunk)) {
        survive_loss(chunk);
        return;
    }
    if (op->cause == CAUSE_SWEPT && *chunk->step == STEP_FORWARD) {
        sweep_destination(chunk);
        end_chunk(chunk, CAUSE_RETRY);
        return;
    }
    if (op->cause) {
        transfer->unknown |= went_unanswered(chunk);
        end_chunk(chunk, op->cause);
        return;
    }
    note_success(chunk);
    if (*++chunk->step == STEP_END)
        end_chunk(chunk, CAUSE_NONE);
    else if (transfer->cause || (transfer->interrupted && *chunk->step != STEP_EMPTY))
        end_chunk(chunk, CAUSE_RETRY);
    else if (chunk->emptied)
        start_again(chunk);
    else
        chunk_take_step(chunk);
}

static unsigned chunk_cost(const struct transfer *transfer, const uint8_t *steps, uint32_t size)
{
    const struct plan *plan = &transfer->plan;
    if (*steps == STEP_WORD)
        return transfer->word.region->ways & WAY_SHARED ? 1 : FLOW_BUDGET / 32;
    if (plan_uses_bounce(plan))
        return BOUNCE_COST;
    if (plan->before || plan->after || *steps == STEP_SYNC)
        return POOL_COST;
    /* One for being a chunk and the rest by bytes, so that flows share a lane by the work that they cause. */
    uint64_t full_size = MAX(plan->chunk_bytes, MIB);
    unsigned rail_pairs = MAX(transfer->rail_count / 2U, 1); /* more rails need more chunks under way */
    uint64_t scaled = (uint64_t)size * (FLOW_BUDGET / CHUNKS_OF_FULL_SIZE - 1) / rail_pairs;
    return 1 + (unsigned)((scaled + full_size / 2) / full_size);
}

enum cause chunk_start(struct transfer *transfer, const uint8_t *steps, uint32_t size)
{
    struct chunk *chunk = malloc(sizeof(*chunk));
    if (!chunk)
        return CAUSE_NO_MEMORY;
    *chunk = (struct chunk){.transfer = transfer,
                            .step = steps,
                            .position = transfer->next,
                            .cost = chunk_cost(transfer, steps, size),
                            .op = {.done = step_done, .size = size, .priority = transfer->request.priority}};
    list_append(&transfer->chunks, &chunk->in_transfer);
    transfer->next += size;
    flow_charge(transfer->flow, transfer->request.priority, chunk->cost, size, steps[1] != STEP_END);
    if (!size || !transfer->lane || take_lane(chunk))
        chunk_take_step(chunk);
    else
        op_finish(chunk_node(chunk), &chunk->op, CAUSE_RETRY);
    return CAUSE_NONE;
}
