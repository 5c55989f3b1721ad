/* Turning each of a chunk's steps into an op. */
#include "daemon/engine/chunk.h"
#include "daemon/peers/link.h"
#include "daemon/remote/atomics.h"
#include "daemon/remote/destination.h"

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
    aim_at_peer(chunk, side, chunk->lane);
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
        op_finish(chunk_node(chunk), &chunk->op, refusal);
    else
        channel->start(chunk_node(chunk), &chunk->op);
}

/* A socket holds on to lent pages, so only a requester's own file lends them. */
static bool may_send_loan(const struct chunk *chunk)
{
    const struct transfer *transfer = chunk->transfer;
    return transfer->plan.before == &file_channel && transfer->plan.middle == &tcp_channel &&
           transfer_has_own_source(transfer) && !chunk->lane->encrypted;
}

static void fill(struct chunk *chunk)
{
    struct transfer *transfer = chunk->transfer;
    chunk->op.dst = claim_place(&chunk->src_slot);
    chunk->op.streaming = false;
    if (may_send_loan(chunk))
        loan_allow(chunk_node(chunk), &chunk->op.loan);
    run_op(chunk, transfer->plan.before, OP_COPY, reach_region(chunk, &transfer->src));
}

static void move(struct chunk *chunk)
{
    struct transfer *transfer = chunk->transfer;
    const struct plan *plan = &transfer->plan;
    enum cause cause = reach_side(chunk, &transfer->src, plan->before);
    if (!cause)
        cause = reach_side(chunk, &transfer->dst, plan->after);
    if (!cause && chunk->op.loan.bytes && !may_send_loan(chunk))
        cause = CAUSE_RETRY; /* the lane has another connection by now */
    chunk->op.own_source = !plan->before && transfer_has_own_source(transfer);
    chunk->op.streaming &= !plan->after;
    chunk->op.pack_src &= !plan->before;
    chunk->op.pack_dst &= !plan->after;
    enum op_kind kind = transfer->src.region->remote   ? OP_READ
                        : transfer->dst.region->remote ? OP_WRITE
                                                       : OP_COPY;
    run_op(chunk, plan->middle, kind, cause);
}

static void forward(struct chunk *chunk)
{
    struct transfer *transfer = chunk->transfer;
    struct extent dst = extent_after(transfer->dst.extent, chunk->position);
    bool encoded =
        destination_encode(&chunk->forwarding, transfer, transfer->dst.handle, dst, chunk->op.size);
    chunk->op.body = &chunk->forwarding;
    chunk->epoch = side_grant(&transfer->dst)->epoch;
    run_op(chunk, &tcp_channel, OP_FORWARD, encoded ? reach_region(chunk, &transfer->src) : CAUSE_NO_MEMORY);
}

static void sync_file(struct chunk *chunk)
{
    struct side *side = &chunk->transfer->dst;
    struct link *link = side_link(side);
    enum cause cause = reach_region(chunk, side);
    if (link)
        chunk->op.lane = link_lane(link, CHANNEL_TCP, chunk->op.priority);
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

void chunk_take_step(struct chunk *chunk)
{
    struct transfer *transfer = chunk->transfer;
    const struct plan *plan = &transfer->plan;
    struct op *op = &chunk->op;
    chunk->step_started = chunk_node(chunk)->now;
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
        fill(chunk);
        break;
    case STEP_EMPTY:
        op->src = claim_place(&chunk->dst_slot);
        run_op(chunk, plan->after, OP_COPY, reach_region(chunk, &transfer->dst));
        break;
    case STEP_OPEN_SOURCE_WINDOW:
        run_op(chunk, plan->middle, OP_OPEN_READ, reach_region(chunk, &transfer->src));
        break;
    case STEP_OPEN_DESTINATION_WINDOW:
        run_op(chunk, plan->middle, chunk_is_relayed(chunk) ? OP_OPEN_RELAY : OP_OPEN_WRITE,
               reach_region(chunk, &transfer->dst));
        break;
    case STEP_COMMIT:
        op->body = &transfer->riders;
        run_op(chunk, plan->middle, chunk_is_relayed(chunk) ? OP_RELAY : OP_COMMIT, CAUSE_NONE);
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
    case STEP_AWAIT_FENCE:
    case STEP_END:
        break;
    }
}
