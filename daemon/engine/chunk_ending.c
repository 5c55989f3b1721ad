/* The chunks of a transfer that is stalled or ending: what they can give back, and what they can still do. */
#include "daemon/engine/chunk.h"
#include "daemon/peers/link.h"
#include "daemon/remote/atomics.h"
#include "daemon/remote/sweep.h"

/* A daemon's own channels can be slow to start, but unlike a client they are rarely stopped. */
#define STALL_LIMIT_WITHOUT_CLIENT (5 * SECOND)

static bool give_back_staging(struct chunk *chunk)
{
    enum step step = *chunk->step;
    bool gave = false;
    if (step >= STEP_MOVE)
        return false;
    if (claim_holds(&chunk->src_slot) && step != STEP_FILL) {
        claim_release(&chunk->src_slot);
        gave = true;
    }
    if (claim_holds(&chunk->dst_slot)) {
        claim_release(&chunk->dst_slot);
        gave = true;
    }
    gave |= chunk->op.window.id != 0;
    chunk_drop_window(chunk);
    chunk->emptied |= gave;
    return gave;
}

bool chunks_give_back_staging(struct transfer *transfer)
{
    bool at_once = transfer->cause || plan_uses_bounce(&transfer->plan), gave = false;
    list_for_each (struct chunk, chunk, &transfer->chunks, in_transfer) {
        if (*chunk->step < STEP_MOVE)
            chunk_leave_queue(chunk, false);
        if (at_once || chunk_node(chunk)->now - chunk->step_started >= STALL_LIMIT_WITHOUT_CLIENT)
            gave |= give_back_staging(chunk);
    }
    return gave;
}

void chunks_withdraw(struct transfer *transfer)
{
    list_for_each (struct chunk, chunk, &transfer->chunks, in_transfer) {
        if (*chunk->step == STEP_TAKE_SOURCE_SLOT)
            claim_release(&chunk->src_slot);
        else if (*chunk->step == STEP_TAKE_DESTINATION_SLOT)
            claim_release(&chunk->dst_slot);
        else if (*chunk->step == STEP_WORD && transfer->word.region->remote)
            atomics_withdraw(&chunk->op);
        else if (*chunk->step == STEP_AWAIT_FENCE)
            engine_changed(chunk_node(chunk));
    }
    chunks_give_back_staging(transfer);
}

/* The requests of a batch that were not the reason for its end are run again, and must not overtake it. */
static bool is_run_again(const struct transfer *transfer)
{
    return transfer->batch && !transfer->client->closing && transfer->cause != CAUSE_RETRY;
}

void chunks_break_connection(struct transfer *transfer)
{
    list_for_each (struct chunk, chunk, &transfer->chunks, in_transfer) {
        if ((*chunk->step == STEP_MOVE && chunk->op.kind != OP_COPY) ||
            (*chunk->step == STEP_COMMIT && is_run_again(transfer)))
            lane_break(chunk->lane, "a request that has to end got no answer");
    }
}

/* What a chunk's present step can still do. */
enum hazard { HAZARD_NONE, HAZARD_MAY_LAND, HAZARD_TOUCHES_CLIENT };

static enum hazard hazard_of(const struct chunk *chunk)
{
    const struct transfer *transfer = chunk->transfer;
    switch (*chunk->step) {
    case STEP_MOVE:
        return HAZARD_TOUCHES_CLIENT;
    case STEP_FILL:
        return transfer->src.region->client == transfer->client ? HAZARD_TOUCHES_CLIENT : HAZARD_NONE;
    case STEP_EMPTY:
        if (is_run_again(transfer) && transfer->plan.after != &staged_channel) /* only that keeps the order */
            return HAZARD_TOUCHES_CLIENT;
        return transfer->dst.region->client == transfer->client ? HAZARD_TOUCHES_CLIENT : HAZARD_MAY_LAND;
    case STEP_WORD:
        return transfer->word.region->client == transfer->client ? HAZARD_TOUCHES_CLIENT : HAZARD_MAY_LAND;
    case STEP_COMMIT:
    case STEP_FORWARD:
        return HAZARD_MAY_LAND;
    case STEP_AWAIT_FENCE: /* it ends by itself as soon as it may */
        return HAZARD_TOUCHES_CLIENT;
    default:
        return HAZARD_NONE;
    }
}

static enum hazard worst_hazard(const struct transfer *transfer)
{
    enum hazard worst = HAZARD_NONE;
    list_for_each (struct chunk, chunk, &transfer->chunks, in_transfer)
        worst = MAX(worst, hazard_of(chunk));
    return worst;
}

bool chunks_hold_report(const struct transfer *transfer)
{
    return worst_hazard(transfer) >= (transfer->out_of_patience ? HAZARD_TOUCHES_CLIENT : HAZARD_MAY_LAND);
}

bool chunks_are_writing(const struct transfer *transfer)
{
    list_for_each (struct chunk, chunk, &transfer->chunks, in_transfer)
        if (*chunk->step == STEP_MOVE || *chunk->step == STEP_EMPTY || *chunk->step == STEP_COMMIT)
            return true;
    return false;
}

bool chunks_may_land(const struct transfer *transfer)
{
    bool unswept = (transfer->request.flags & RING_UNSETTLED) ||
                   (transfer->handed_on && sweep_is_awaited(&transfer->dst));
    return worst_hazard(transfer) != HAZARD_NONE ||
           (unswept && transfer_bytes_in_place(transfer) < transfer->request.size);
}
