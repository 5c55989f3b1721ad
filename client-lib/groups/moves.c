/* The collectives that only move data. A broadcast is relayed from node to node, and a large allgather is a
 * broadcast from each rank. In the others every block has one receiver, so ranks exchange them in pairs. */
#include "client-lib/groups/faults.h"
#include "client-lib/groups/plans.h"

/* An allgather of smaller blocks takes one step and more bytes. */
#define PAIRWISE_BYTES (16 * KIB)

struct relay {
    gpurdma_group *group;
    struct lane *lane;
    uint64_t input_at, output_at, bytes;
    int root;
    unsigned fan_out;
};

static int relay_captain(const struct relay *relay, unsigned node)
{
    const gpurdma_group *group = relay->group;
    return group->members[relay->root].node == node ? relay->root : captain_of(group, node, group->run.chunk);
}

/* Where a captain holds the chunk for its node. */
static uint8_t *relay_holder(const struct relay *relay, int captain)
{
    const struct run *run = &relay->group->run;
    unsigned local = relay->group->members[captain].local;
    if (captain == relay->root && (run->small || run->direct))
        return (uint8_t *)run->inputs[local] + relay->input_at;
    return area_of(relay->lane, local, AREA_INPUT);
}

static void relay_as_captain(const struct relay *relay, uint8_t *holder, uint64_t ready)
{
    const gpurdma_group *group = relay->group;
    const struct run *run = &group->run;
    unsigned nodes = group->node_count, origin = group->members[relay->root].node;
    unsigned place = (group->node + nodes - origin) % nodes;
    if (place > 0) {
        int parent = relay_captain(relay, (origin + (place - 1) / relay->fan_out) % nodes);
        lane_receive(relay->lane, parent, 0, holder, relay->bytes);
        lane_settle(relay->lane);
    } else if (!run->small && !run->direct) {
        lane_copy(relay->lane, holder, run->call->input + relay->input_at, relay->bytes,
                  run->on_gpu || run->input_on_gpu);
    }
    lane_post(relay->lane, ready);
    for (unsigned i = 1; i <= relay->fan_out && place * relay->fan_out + i < nodes; i++)
        lane_send(relay->lane, relay_captain(relay, (origin + place * relay->fan_out + i) % nodes), 0, holder,
                  relay->bytes);
}

static bool plan_relay(gpurdma_group *group, struct lane *lane)
{
    const struct run *run = &group->run;
    const struct signature *signature = &run->call->signature;
    uint64_t total = block_bytes(signature),
             blocks = signature->kind == ALLGATHER ? (uint64_t)group->size : 1;
    struct relay relay = {group, lane, .input_at = run->chunk / blocks * run->chunk_count};
    if (relay.input_at >= total)
        return false;
    relay.bytes = MIN(run->chunk_count, total - relay.input_at);
    relay.root = signature->kind == ALLGATHER ? group->by_node[run->chunk % blocks] : signature->root;
    relay.output_at = relay.input_at + (signature->kind == ALLGATHER ? (uint64_t)relay.root * total : 0);
    /* A chain sends each byte once, but needs enough chunks to fill it. */
    relay.fan_out = total * blocks >= group->node_count * run->chunk_count ? 1 : 2;

    int captain = relay_captain(&relay, group->node);
    uint8_t *holder = relay_holder(&relay, captain);
    uint64_t ready = lane_tick(lane);
    if (captain == group->rank)
        relay_as_captain(&relay, holder, ready);
    lane_wait(lane, ready, 1U << group->members[captain].local);
    if (!(relay.root == group->rank && run->call->in_place))
        lane_deliver(lane, run->call->output + relay.output_at, holder, relay.bytes,
                     run->on_gpu || run->output_on_gpu);
    if (!run->small && !(run->direct && captain == relay.root))
        lane_barrier(lane); /* before the next chunk takes the area */
    return true;
}

static bool sends_to(const struct signature *signature, int from, int to)
{
    if (signature->kind == GATHER)
        return to == signature->root;
    return signature->kind != SCATTER || from == signature->root;
}

static struct span block_for(const gpurdma_group *group, int to)
{
    const struct collective_call *call = group->run.call;
    if (call->signature.kind == ALLTOALLV)
        return call->blocks[group->size + to];
    uint64_t bytes = block_bytes(&call->signature);
    bool whole = call->signature.kind == GATHER || call->signature.kind == ALLGATHER;
    return (struct span){whole ? 0 : (uint64_t)to * bytes, bytes};
}

static struct span block_from(const gpurdma_group *group, int from)
{
    const struct collective_call *call = group->run.call;
    if (call->signature.kind == ALLTOALLV)
        return call->blocks[from];
    uint64_t bytes = block_bytes(&call->signature);
    return (struct span){call->signature.kind == SCATTER ? 0 : (uint64_t)from * bytes, bytes};
}

static struct span piece_of(const struct run *run, struct span block, uint64_t most)
{
    uint64_t moved = MIN(run->moved, block.bytes);
    return (struct span){block.offset + moved, MIN(most, block.bytes - moved)};
}

/* These plan the next piece of an exchange, and return whether it is the last. */

static bool copy_own_block(gpurdma_group *group, struct lane *lane)
{
    struct run *run = &group->run;
    struct span block = block_from(group, group->rank), to = piece_of(run, block, run->chunk_count);
    const uint8_t *from = run->call->input + block_for(group, group->rank).offset + run->moved;
    if (run->input_on_gpu != run->output_on_gpu) { /* the GPU reaches only pinned host memory */
        lane_copy(lane, area_of(lane, group->local, AREA_INPUT), from, to.bytes, run->input_on_gpu);
        from = area_of(lane, group->local, AREA_INPUT);
    }
    lane_deliver(lane, run->call->output + to.offset, from, to.bytes, run->output_on_gpu);
    run->moved += to.bytes;
    return run->moved == block.bytes;
}

static bool read_from_mate(gpurdma_group *group, struct lane *lane, int mate)
{
    struct run *run = &group->run;
    unsigned local = group->members[mate].local;
    struct span block = block_from(group, mate), source = block_for(group, group->rank);
    if (run->call->signature.kind == ALLTOALLV) {
        source = run->offers[local].blocks[group->local];
        if (source.bytes != block.bytes ||
            !range_fits(source.offset, source.bytes, run->offers[local].input_bytes)) {
            group_fail_block(group, mate, source.bytes, block.bytes);
            return true;
        }
    }
    struct span to = piece_of(run, block, run->on_gpu ? UINT64_MAX : run->chunk_count);
    if (to.bytes > 0)
        lane_deliver(lane, run->call->output + to.offset, run->inputs[local] + source.offset + run->moved,
                     to.bytes, run->output_on_gpu);
    run->moved += to.bytes;
    return run->moved == block.bytes;
}

/* The daemon would keep hold of GPU memory outside any region, which its owner may free at any time. */
static bool avoids_daemon(const gpurdma_group *group, bool on_gpu)
{
    return on_gpu && !group->run.small && !group->run.offers[group->local].exported;
}

static const uint8_t *source_of(const gpurdma_group *group, struct lane *lane, struct span piece)
{
    const struct run *run = &group->run;
    if (piece.bytes == 0)
        return NULL;
    if (run->small)
        return run->inputs[group->local] + piece.offset;
    if (!swaps_blocks(run->call) && !avoids_daemon(group, run->input_on_gpu))
        return run->call->input + piece.offset;
    uint8_t *area = area_of(lane, group->local, AREA_INPUT);
    lane_copy(lane, area, run->call->input + piece.offset, piece.bytes, run->input_on_gpu);
    return area;
}

/* An empty block still has one message, so that a receiver that expects more learns of it. */
static bool exchange_messages(gpurdma_group *group, struct lane *lane, int partner)
{
    struct run *run = &group->run;
    bool sends = sends_to(&run->call->signature, group->rank, partner);
    bool receives = sends_to(&run->call->signature, partner, group->rank);
    struct span out = sends ? block_for(group, partner) : (struct span){0};
    struct span in = receives ? block_from(group, partner) : (struct span){0};
    struct span sent = piece_of(run, out, HOST_AREA_BYTES), received = piece_of(run, in, HOST_AREA_BYTES);
    const uint8_t *source = source_of(group, lane, sent);
    uint8_t *output = received.bytes ? run->call->output + received.offset : NULL;
    uint8_t *target = output && avoids_daemon(group, run->output_on_gpu)
                          ? area_of(lane, group->local, AREA_ARRIVALS)
                          : output;
    lane->tag = run->tag + run->moved / HOST_AREA_BYTES * STAGES_MAX;
    if (receives && (received.bytes > 0 || run->moved == 0))
        lane_piece(lane, STEP_RECEIVE, partner, target, received.bytes, in.bytes);
    if (sends && (sent.bytes > 0 || run->moved == 0))
        lane_piece(lane, STEP_SEND, partner, source, sent.bytes, out.bytes);
    if (target != output) {
        lane_settle(lane);
        lane_deliver(lane, output, target, received.bytes, true);
    }
    run->moved += HOST_AREA_BYTES;
    return run->moved >= MAX(in.bytes, out.bytes);
}

static bool plan_piece(gpurdma_group *group, struct lane *lane, int partner)
{
    const struct run *run = &group->run;
    bool receives = sends_to(&run->call->signature, partner, group->rank);
    if (partner == group->rank && (!receives || run->call->in_place))
        return true;
    if (group->members[partner].node == group->node && (run->small || run->direct))
        return !receives || read_from_mate(group, lane, partner);
    return partner == group->rank ? copy_own_block(group, lane) : exchange_messages(group, lane, partner);
}

/* In turn t, the ranks whose sum is t meet. All take the turns in order, so none waits in a circle. */
static bool plan_pairs(gpurdma_group *group, struct lane *lane)
{
    struct run *run = &group->run;
    uint64_t ranks = (uint64_t)group->size;
    while (run->turn < ranks && lane_is_idle(lane) && !group->fault.cause) {
        if (plan_piece(group, lane, (int)((run->turn + ranks - (uint64_t)group->rank) % ranks))) {
            run->turn++;
            run->moved = 0;
        }
    }
    return !lane_is_idle(lane);
}

void plan_move(gpurdma_group *group)
{
    struct run *run = &group->run;
    const struct signature *signature = &run->call->signature;
    bool relayed = signature->kind == BROADCAST ||
                   (signature->kind == ALLGATHER && block_bytes(signature) > PAIRWISE_BYTES);
    bool empty = signature->count == 0 && signature->kind != ALLTOALLV;
    run->chunk_count = chunk_bytes(group);
    run->turn = empty ? (uint64_t)group->size : 0;
    run->moved = 0;
    run->plan = relayed ? plan_relay : plan_pairs;
}
