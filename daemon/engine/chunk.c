#include "daemon/engine/chunk.h"

#include <errno.h>

#include "daemon/control/client.h"
#include "daemon/engine/flow.h"
#include "daemon/engine/trace.h"
#include "daemon/peers/link.h"
#include "daemon/remote/atomics.h"
#include "daemon/remote/destination.h"
#include "proto/bounce.h"

/* What a chunk takes of its flow's budget. A flow leaves some of a client's bounce slots to the others. */
#define BOUNCE_COST (FLOW_BUDGET / (BOUNCE_SLOTS * 3 / 8) + 1)
#define POOL_COST (FLOW_BUDGET / 8)
#define CHUNKS_OF_FULL_SIZE 8
/* A daemon's own channels can be slow to start, but unlike a client they are rarely stopped. */
#define STALL_LIMIT_WITHOUT_CLIENT (5 * SECOND)

static struct node *node_of(const struct chunk *chunk)
{
    return chunk->transfer->client->node;
}

static struct place region_place(const struct chunk *chunk, const struct side *side)
{
    return (struct place){side->region, extent_after(side->extent, chunk->position)};
}

static void aim_at_peer(struct chunk *chunk, const struct side *side, struct lane *lane)
{
    chunk->op.lane = lane;
    chunk->op.grant = side->handle->grant;
    chunk->op.member = side->handle->member;
    chunk->op.lease = side->lease;
}

/* Sets one end of the op to the side's region itself. */
static enum cause reach_region(struct chunk *chunk, const struct side *side)
{
    bool source = side == &chunk->transfer->src;
    *(source ? &chunk->op.src : &chunk->op.dst) = region_place(chunk, side);
    if (!side->region->remote)
        return pass_enter(source ? &chunk->src_pass : &chunk->dst_pass, side->region, side->handle->grant,
                          side->lease);
    aim_at_peer(chunk, side, chunk->transfer->lane);
    return CAUSE_NONE;
}

/* Sets one end of the op to the side's slot or window, if it is staged, and else to its region. */
static enum cause reach_side(struct chunk *chunk, const struct side *side, bool staged)
{
    if (!staged)
        return reach_region(chunk, side);
    bool source = side == &chunk->transfer->src;
    struct place *place = source ? &chunk->op.src : &chunk->op.dst;
    if (side->region->remote)
        *place = (struct place){side->region, {NULL, 0}};
    else
        *place = claim_place(source ? &chunk->src_slot : &chunk->dst_slot);
    return CAUSE_NONE;
}

static void run_op(struct chunk *chunk, const struct channel *channel, enum op_kind kind, enum cause refusal)
{
    chunk->op.kind = kind;
    if (refusal)
        op_finish(node_of(chunk), &chunk->op, refusal);
    else
        channel->start(node_of(chunk), &chunk->op);
}

static void move(struct chunk *chunk)
{
    struct transfer *transfer = chunk->transfer;
    const struct plan *plan = &transfer->plan;
    enum cause cause = reach_side(chunk, &transfer->src, plan->before);
    if (!cause)
        cause = reach_side(chunk, &transfer->dst, plan->after);
    chunk->op.own_source = !plan->before && transfer_has_own_source(transfer);
    chunk->op.streaming &= !plan->after;
    chunk->op.pack_src &= !plan->before;
    chunk->op.pack_dst &= !plan->after;
    enum op_kind kind = transfer->src.region->remote   ? OP_READ
                        : transfer->dst.region->remote ? OP_WRITE
                                                       : OP_COPY;
    run_op(chunk, plan->middle, kind, cause);
}

static bool is_relayed(const struct chunk *chunk)
{
    return buffer_size(&chunk->transfer->riders);
}

static void forward(struct chunk *chunk)
{
    struct transfer *transfer = chunk->transfer;
    struct extent dst = extent_after(transfer->dst.extent, chunk->position);
    bool encoded =
        destination_encode(&chunk->forwarding, &transfer->request, transfer->dst.handle, dst, chunk->op.size);
    chunk->op.body = &chunk->forwarding;
    run_op(chunk, &tcp_channel, OP_FORWARD, encoded ? reach_region(chunk, &transfer->src) : CAUSE_NO_MEMORY);
}

static void sync_file(struct chunk *chunk)
{
    struct side *side = &chunk->transfer->dst;
    struct link *link = side_link(side);
    enum cause cause = reach_region(chunk, side);
    if (link)
        chunk->op.lane = &link->tcp[chunk->op.priority];
    run_op(chunk, link ? &tcp_channel : &file_channel, OP_SYNC, cause);
}

static void apply_word(struct chunk *chunk)
{
    struct transfer *transfer = chunk->transfer;
    const struct ring_request *request = &transfer->request;
    struct side *side = &transfer->word;
    struct op *op = &chunk->op;
    op->word = (struct word_op){
        .kind = request->word_kind, .operand = request->word_operand, .expected = request->word_expected};
    op->dst = (struct place){side->region, side->extent};
    op->kind = OP_ATOMIC;
    if (side->region->remote) {
        aim_at_peer(chunk, side, transfer->word_lane);
        atomics_send(op);
        return;
    }
    run_op(chunk, side->region->ways & WAY_SHARED ? &memcpy_channel : &staged_channel, OP_ATOMIC,
           pass_enter(&chunk->dst_pass, side->region, side->handle->grant, side->lease));
}

static void take_step(struct chunk *chunk)
{
    struct transfer *transfer = chunk->transfer;
    const struct plan *plan = &transfer->plan;
    struct op *op = &chunk->op;
    chunk->step_started = node_of(chunk)->now;
    op->streaming = transfer->streaming;
    op->durable = transfer->request.copy_flags & COPY_DURABLE;
    op->plain = transfer->request.copy_flags & COPY_PLAIN;
    op->pack_src = plan->pack_src && *chunk->step != STEP_EMPTY;
    op->pack_dst = plan->pack_dst && *chunk->step != STEP_FILL;

    switch ((enum step)chunk->step[0]) {
    case STEP_TAKE_SOURCE_SLOT:
        claim_take(&chunk->src_slot, staging_for(transfer->src.region), STAGING_SOURCE, op);
        break;
    case STEP_TAKE_DESTINATION_SLOT:
        claim_take(&chunk->dst_slot, staging_for(transfer->dst.region), STAGING_DESTINATION, op);
        break;
    case STEP_FILL:
        op->dst = claim_place(&chunk->src_slot);
        op->streaming = false;
        run_op(chunk, plan->before, OP_COPY, reach_region(chunk, &transfer->src));
        break;
    case STEP_EMPTY:
        op->src = claim_place(&chunk->dst_slot);
        run_op(chunk, plan->after, OP_COPY, reach_region(chunk, &transfer->dst));
        break;
    case STEP_OPEN_SOURCE_WINDOW:
        run_op(chunk, plan->middle, OP_OPEN_READ, reach_region(chunk, &transfer->src));
        break;
    case STEP_OPEN_DESTINATION_WINDOW:
        run_op(chunk, plan->middle, is_relayed(chunk) ? OP_OPEN_RELAY : OP_OPEN_WRITE,
               reach_region(chunk, &transfer->dst));
        break;
    case STEP_COMMIT:
        op->body = &transfer->riders;
        run_op(chunk, plan->middle, is_relayed(chunk) ? OP_RELAY : OP_COMMIT, CAUSE_NONE);
        break;
    case STEP_CHECK_LEASE:
        aim_at_peer(chunk, transfer->src.region->remote ? &transfer->src : &transfer->dst, transfer->lane);
        run_op(chunk, plan->middle, OP_CHECK_LEASE, CAUSE_NONE);
        break;
    case STEP_MOVE:
        move(chunk);
        break;
    case STEP_FORWARD:
        forward(chunk);
        break;
    case STEP_SYNC:
        sync_file(chunk);
        break;
    case STEP_WORD:
        apply_word(chunk);
        break;
    case STEP_END:
        break;
    }
}

static void drop_window(struct chunk *chunk)
{
    if (chunk->op.window.id)
        lane_drop_window(chunk->op.lane, &chunk->op.window);
}

static void release_staging(struct chunk *chunk)
{
    claim_release(&chunk->src_slot);
    claim_release(&chunk->dst_slot);
    drop_window(chunk);
}

/* None of its bytes has been moved yet, so the other chunks are not concerned. */
static void start_again(struct chunk *chunk)
{
    release_staging(chunk);
    chunk->emptied = false;
    chunk->step = chunk->transfer->plan.steps;
    take_step(chunk);
}

static void end_chunk(struct chunk *chunk, enum cause cause)
{
    struct transfer *transfer = chunk->transfer;
    release_staging(chunk);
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
        claim_release(&chunk->src_slot);
        if (transfer->src.region->remote)
            drop_window(chunk);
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
        return op->cause == CAUSE_RETRY || cause_status(op->cause) == -EHOSTUNREACH;
    bool writes_region = *chunk->step == STEP_COMMIT ||
                         (*chunk->step == STEP_MOVE && op->kind == OP_WRITE && !chunk->transfer->plan.after);
    return writes_region && op->cause == CAUSE_RETRY;
}

static void step_done(struct op *op)
{
    struct chunk *chunk = container_of(op, struct chunk, op);
    struct transfer *transfer = chunk->transfer;
    pass_leave(&chunk->src_pass);
    pass_leave(&chunk->dst_pass);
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
        take_step(chunk);
}

static bool uses_bounce(const struct plan *plan)
{
    return plan->before == &staged_channel || plan->after == &staged_channel;
}

static unsigned chunk_cost(const struct transfer *transfer, const uint8_t *steps, uint32_t size)
{
    const struct plan *plan = &transfer->plan;
    if (*steps == STEP_WORD)
        return transfer->word.region->ways & WAY_SHARED ? 1 : FLOW_BUDGET / 32;
    if (uses_bounce(plan))
        return BOUNCE_COST;
    if (plan->before || plan->after || *steps == STEP_SYNC)
        return POOL_COST;
    /* By bytes, so that flows with different chunks get equal shares of a lane. */
    uint64_t full_size = MAX(plan->chunk_bytes, MIB);
    return 1 + (unsigned)((uint64_t)size * (FLOW_BUDGET / CHUNKS_OF_FULL_SIZE - 1) / full_size);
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
    take_step(chunk);
    return CAUSE_NONE;
}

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
    drop_window(chunk);
    chunk->emptied |= gave;
    return gave;
}

bool chunks_give_back_staging(struct transfer *transfer)
{
    bool at_once = transfer->cause || uses_bounce(&transfer->plan), gave = false;
    list_for_each (struct chunk, chunk, &transfer->chunks, in_transfer)
        if (at_once || node_of(chunk)->now - chunk->step_started >= STALL_LIMIT_WITHOUT_CLIENT)
            gave |= give_back_staging(chunk);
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
    }
    chunks_give_back_staging(transfer);
}

void chunks_break_connection(struct transfer *transfer)
{
    list_for_each (struct chunk, chunk, &transfer->chunks, in_transfer) {
        if (*chunk->step == STEP_MOVE && chunk->op.kind != OP_COPY) {
            lane_break(transfer->lane, "a request that has to end got no answer");
            return;
        }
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
        return transfer->dst.region->client == transfer->client ? HAZARD_TOUCHES_CLIENT : HAZARD_MAY_LAND;
    case STEP_WORD:
        return transfer->word.region->client == transfer->client ? HAZARD_TOUCHES_CLIENT : HAZARD_MAY_LAND;
    case STEP_COMMIT:
        /* Unless its riders have all gone, a relayed chunk must be known to be over before they get it anew.
         */
        return is_relayed(chunk) && transfer->cause != CAUSE_CANCELLED && transfer->cause != CAUSE_RETRY
                   ? HAZARD_TOUCHES_CLIENT
                   : HAZARD_MAY_LAND;
    case STEP_FORWARD:
        return HAZARD_MAY_LAND;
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

bool chunks_may_land(const struct transfer *transfer)
{
    return worst_hazard(transfer) != HAZARD_NONE;
}
