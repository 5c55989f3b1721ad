/* What the captains of a chunk do between nodes. Partials travel unrounded, and either one node computes a
 * result or all compute it in the same order, so every rank gets the same bits. */
#include "client-lib/groups/plans.h"

enum { STAGE_SHARES, STAGE_RESULTS, STAGE_ROUNDS };

struct trip {
    struct lane *lane;
    const gpurdma_group *group;
    const struct exchange *exchange;
    uint8_t *partials, *arrivals;
    uint64_t width, partial_width;
};

static bool holds_partials(const struct trip *trip, unsigned node)
{
    return trip->group->nodes[node].size > 1;
}

static uint64_t share_width(const struct trip *trip, unsigned node)
{
    return holds_partials(trip, node) ? trip->partial_width : trip->width;
}

static bool wants_result(const struct trip *trip, unsigned node)
{
    return trip->exchange->root < 0 || trip->group->members[trip->exchange->root].node == node;
}

static void send_to(const struct trip *trip, unsigned node, unsigned stage, const void *buffer,
                    uint64_t bytes)
{
    if (bytes > 0)
        lane_send(trip->lane, captain_of(trip->group, node, trip->exchange->rotation), stage, buffer, bytes);
}

static void receive_from(const struct trip *trip, unsigned node, unsigned stage, void *buffer, uint64_t bytes)
{
    if (bytes > 0)
        lane_receive(trip->lane, captain_of(trip->group, node, trip->exchange->rotation), stage, buffer,
                     bytes);
}

/* Folds this node's part in the order of the nodes. */
static void fold_arrivals(const struct trip *trip, struct span part)
{
    const gpurdma_group *group = trip->group;
    uint64_t slot_bytes = part.bytes * trip->partial_width;
    uint8_t *carry = trip->arrivals + group->node * slot_bytes;
    const struct exchange *exchange = trip->exchange;
    const uint8_t *own = (exchange->input ?: exchange->share) + part.offset * share_width(trip, group->node);
    struct reduction reduction;
    reduction_begin(&reduction, group, part.bytes);
    for (unsigned node = 0; node < group->node_count; node++) {
        if (reduction.input_count == REDUCE_INPUTS_MAX) {
            reduction_write(&reduction, carry, true);
            lane_reduce(trip->lane, &reduction, group->run.on_gpu);
            reduction_begin(&reduction, group, part.bytes);
            reduction_read(&reduction, carry, true);
        }
        reduction_read(&reduction, node == group->node ? own : trip->arrivals + node * slot_bytes,
                       holds_partials(trip, node));
    }
    if (exchange->output)
        reduction_deliver(&reduction, exchange->output + part.offset * trip->width);
    reduction_write(&reduction, exchange->result + part.offset * trip->width, false);
    lane_reduce(trip->lane, &reduction, group->run.on_gpu);
}

/* Each node reduces one part and hands it round: 2 (n - 1) / n of the chunk leave each node, in two steps. */
static void exchange_parts(const struct trip *trip)
{
    const struct exchange *exchange = trip->exchange;
    unsigned nodes = trip->group->node_count, me = trip->group->node;
    struct span own = part_of(exchange->count, nodes, me);
    for (unsigned turn = 1; turn < nodes; turn++) {
        unsigned to = (me + turn) % nodes, from = (me + nodes - turn) % nodes;
        struct span part = part_of(exchange->count, nodes, to);
        receive_from(trip, from, STAGE_SHARES, trip->arrivals + from * own.bytes * trip->partial_width,
                     own.bytes * share_width(trip, from));
        send_to(trip, to, STAGE_SHARES, exchange->share + part.offset * share_width(trip, me),
                part.bytes * share_width(trip, me));
    }
    lane_settle(trip->lane);
    fold_arrivals(trip, own);
    for (unsigned turn = 1; turn < nodes; turn++) {
        unsigned to = (me + turn) % nodes, from = (me + nodes - turn) % nodes;
        struct span part = part_of(exchange->count, nodes, from);
        if (wants_result(trip, me))
            receive_from(trip, from, STAGE_RESULTS, exchange->result + part.offset * trip->width,
                         part.bytes * trip->width);
        if (wants_result(trip, to))
            send_to(trip, to, STAGE_RESULTS, exchange->result + own.offset * trip->width,
                    own.bytes * trip->width);
    }
    lane_settle(trip->lane);
}

/* Between two nodes, a swap sends no more than handing parts round does, and takes one step. */
static void exchange_wholes(const struct trip *trip)
{
    const struct exchange *exchange = trip->exchange;
    unsigned me = trip->group->node, other = 1 - me;
    receive_from(trip, other, STAGE_SHARES, trip->arrivals, exchange->count * trip->width);
    send_to(trip, other, STAGE_SHARES, exchange->share, exchange->count * trip->width);
    lane_settle(trip->lane);
    struct reduction reduction;
    reduction_begin(&reduction, trip->group, exchange->count);
    for (unsigned node = 0; node < 2; node++)
        reduction_read(&reduction, node == me ? exchange->share : trip->arrivals, holds_partials(trip, node));
    if (exchange->output)
        reduction_deliver(&reduction, exchange->output);
    else
        reduction_write(&reduction, exchange->result, false);
    lane_reduce(trip->lane, &reduction, trip->group->run.on_gpu);
}

bool exchange_swaps(const gpurdma_group *group)
{
    const struct signature *signature = &group->run.call->signature;
    bool widens = group->widest_node > 1 &&
                  reduce_partial_bytes(signature->type, signature->op) > reduce_type_bytes(signature->type);
    return group->run.across == GPURDMA_ACROSS_BANDWIDTH && group->node_count == 2 &&
           signature->kind == ALLREDUCE && !widens;
}

static void fold_pair(const struct trip *trip, bool own_first, bool last)
{
    struct reduction reduction;
    reduction_begin(&reduction, trip->group, trip->exchange->count);
    reduction_read(&reduction, own_first ? trip->partials : trip->arrivals, true);
    reduction_read(&reduction, own_first ? trip->arrivals : trip->partials, true);
    reduction_write(&reduction, last ? trip->exchange->result : trip->partials, !last);
    lane_settle(trip->lane);
    lane_reduce(trip->lane, &reduction, trip->group->run.on_gpu);
}

static void widen_share(const struct trip *trip)
{
    struct reduction reduction;
    reduction_begin(&reduction, trip->group, trip->exchange->count);
    reduction_read(&reduction, trip->exchange->share, false);
    reduction_write(&reduction, trip->partials, true);
    lane_reduce(trip->lane, &reduction, trip->group->run.on_gpu);
}

/* Recursive doubling among a power of two of the nodes; each of the rest goes through one of those. */
static void exchange_doubling(const struct trip *trip)
{
    unsigned nodes = trip->group->node_count, me = trip->group->node;
    unsigned core = 1U << (31 - __builtin_clz(nodes));
    uint64_t bytes = trip->exchange->count * trip->partial_width;
    uint64_t result_bytes = trip->exchange->count * trip->width;
    if (!holds_partials(trip, me))
        widen_share(trip);
    if (me >= core) {
        send_to(trip, me - core, STAGE_SHARES, trip->partials, bytes);
        receive_from(trip, me - core, STAGE_RESULTS, trip->exchange->result, result_bytes);
        lane_settle(trip->lane);
        return;
    }
    if (me + core < nodes) {
        receive_from(trip, me + core, STAGE_SHARES, trip->arrivals, bytes);
        fold_pair(trip, true, false);
    }
    for (unsigned distance = 1, stage = STAGE_ROUNDS; distance < core; distance *= 2, stage++) {
        receive_from(trip, me ^ distance, stage, trip->arrivals, bytes);
        send_to(trip, me ^ distance, stage, trip->partials, bytes);
        fold_pair(trip, !(me & distance), 2 * distance == core);
    }
    if (me + core < nodes)
        send_to(trip, me + core, STAGE_RESULTS, trip->exchange->result, result_bytes);
    lane_settle(trip->lane);
}

void exchange_across(struct lane *lane, const struct exchange *exchange)
{
    const gpurdma_group *group = lane->group;
    const struct signature *signature = &group->run.call->signature;
    struct trip trip = {
        .lane = lane,
        .group = group,
        .exchange = exchange,
        .partials = area_of(lane, group->local, AREA_PARTIAL),
        .arrivals = area_of(lane, group->local, AREA_ARRIVALS),
        .width = reduce_type_bytes(signature->type),
        .partial_width = reduce_partial_bytes(signature->type, signature->op),
    };
    if (group->run.across == GPURDMA_ACROSS_LATENCY)
        exchange_doubling(&trip);
    else if (exchange_swaps(group))
        exchange_wholes(&trip);
    else
        exchange_parts(&trip);
}

void barrier_across(struct lane *lane)
{
    const gpurdma_group *group = lane->group;
    unsigned nodes = group->node_count, me = group->node;
    uint64_t passed = lane_tick(lane);
    if (group->local != 0) {
        lane_wait(lane, passed, 1);
        return;
    }
    for (unsigned distance = 1, stage = 0; distance < nodes; distance *= 2, stage++) {
        lane_receive(lane, node_rank(group, (me + nodes - distance) % nodes, 0), stage, NULL, 0);
        lane_send(lane, node_rank(group, (me + distance) % nodes, 0), stage, NULL, 0);
        lane_settle(lane);
    }
    lane_post(lane, passed);
}
