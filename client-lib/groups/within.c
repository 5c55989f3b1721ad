/* The three reductions. Each chunk is reduced within the node, exchanged with the other nodes by the node's
 * captain, and copied from there by the ranks that want it. A reduce-scatter is a reduce to each rank. */
#include <string.h>

#include "client-lib/groups/plans.h"
#include "client-lib/reduce/reduce.h"

struct chunk {
    gpurdma_group *group;
    struct lane *lane;
    const struct run *run;
    uint64_t count;
    uint64_t input_at, output_at; /* in bytes */
    uint64_t width, partial_width;
    uint64_t rotation;
    int root; /* or -1 */
    unsigned me, captain;
    bool alone; /* there is no other node, so the node's share is the result */
};

static bool wants_result(const struct chunk *chunk, unsigned local)
{
    return chunk->root < 0 || chunk->group->mates[local].rank == chunk->root;
}

static const uint8_t *own_input(const struct chunk *chunk)
{
    return chunk->run->call->input + chunk->input_at;
}

static uint8_t *own_output(const struct chunk *chunk)
{
    return chunk->run->call->output + chunk->output_at;
}

static const uint8_t *input_of(const struct chunk *chunk, unsigned local)
{
    if (chunk->run->direct)
        return chunk->run->inputs[local] + chunk->input_at;
    if (local == chunk->me && own_buffers_in_reach(chunk->run))
        return own_input(chunk);
    return area_of(chunk->lane, local, AREA_INPUT);
}

static void stage_input(const struct chunk *chunk, uint8_t *area, uint64_t first, uint64_t count)
{
    uint64_t at = first * chunk->width;
    lane_copy(chunk->lane, area + at, own_input(chunk) + at, count * chunk->width,
              chunk->run->on_gpu || chunk->run->input_on_gpu);
}

static void deliver(const struct chunk *chunk, const uint8_t *result, uint64_t first, uint64_t count)
{
    uint64_t at = first * chunk->width;
    if (wants_result(chunk, chunk->me))
        lane_deliver(chunk->lane, own_output(chunk) + at, result + at, count * chunk->width,
                     chunk->run->on_gpu || chunk->run->output_on_gpu);
}

/* Where the node's reduction goes. */
static uint8_t *share_of(const struct chunk *chunk)
{
    return area_of(chunk->lane, chunk->captain, chunk->alone ? AREA_ARRIVALS : AREA_PARTIAL);
}

static uint8_t *result_of(const struct chunk *chunk)
{
    return area_of(chunk->lane, chunk->captain, chunk->alone ? AREA_ARRIVALS : AREA_INPUT);
}

static struct exchange exchange_of(const struct chunk *chunk, const uint8_t *share, uint8_t *result)
{
    return (struct exchange){chunk->count, chunk->rotation, chunk->root, share, .result = result};
}

static void exchange(const struct chunk *chunk, const uint8_t *share, uint8_t *result)
{
    struct exchange whole = exchange_of(chunk, share, result);
    exchange_across(chunk->lane, &whole);
}

/* The part that a reduction reads and writes in this rank's own buffers, if it can reach them. */
static struct span kept_of(const struct chunk *chunk, struct span part)
{
    return own_buffers_in_reach(chunk->run) ? part : (struct span){0};
}

static void stage_all_but(const struct chunk *chunk, uint8_t *area, struct span kept)
{
    stage_input(chunk, area, 0, kept.offset);
    stage_input(chunk, area, kept.offset + kept.bytes, chunk->count - kept.offset - kept.bytes);
}

static void deliver_all_but(const struct chunk *chunk, const uint8_t *result, struct span kept)
{
    deliver(chunk, result, 0, kept.offset);
    deliver(chunk, result, kept.offset + kept.bytes, chunk->count - kept.offset - kept.bytes);
}

/* The captain has the node's share. */
static void finish_from_captain(const struct chunk *chunk)
{
    uint64_t ready = lane_tick(chunk->lane);
    if (chunk->me == chunk->captain) {
        if (!chunk->alone)
            exchange(chunk, share_of(chunk), result_of(chunk));
        lane_post(chunk->lane, ready);
    }
    lane_wait(chunk->lane, ready, 1U << chunk->captain);
    deliver(chunk, result_of(chunk), 0, chunk->count);
    lane_barrier(chunk->lane); /* before the next chunk takes the areas */
}

static void plan_only_rank_of_node(const struct chunk *chunk)
{
    uint8_t *area = area_of(chunk->lane, 0, AREA_INPUT);
    struct exchange whole = exchange_of(chunk, chunk->run->direct ? own_input(chunk) : area, area);
    struct span kept = {0};
    bool swaps = exchange_swaps(chunk->group);
    if (swaps)
        kept = kept_of(chunk, (struct span){0, chunk->count});
    else if (chunk->run->across == GPURDMA_ACROSS_BANDWIDTH)
        kept = kept_of(chunk, part_of(chunk->count, chunk->group->node_count, chunk->group->node));
    if (kept.bytes > 0) {
        whole.input = own_input(chunk);
        whole.output = wants_result(chunk, 0) ? own_output(chunk) : NULL;
    }
    if (!chunk->run->direct)
        stage_all_but(chunk, area, swaps ? (struct span){0} : kept);
    exchange_across(chunk->lane, &whole);
    deliver_all_but(chunk, area, kept);
}

static void plan_shared_buffer(const struct chunk *chunk)
{
    const gpurdma_group *group = chunk->group;
    uint8_t *buffer = area_of(chunk->lane, chunk->captain, AREA_INPUT);
    uint64_t slot_bytes = chunk->run->chunk_count * chunk->width;
    stage_input(chunk, buffer + chunk->me * slot_bytes, 0, chunk->count);
    uint64_t filled = lane_tick(chunk->lane);
    lane_post(chunk->lane, filled);
    if (chunk->me == chunk->captain) {
        struct reduction reduction;
        reduction_begin(&reduction, group, chunk->count);
        for (unsigned local = 0; local < group->mate_count; local++)
            reduction_read(&reduction, buffer + local * slot_bytes, false);
        reduction_write(&reduction, share_of(chunk), !chunk->alone);
        lane_wait(chunk->lane, filled, all_mates(group));
        lane_reduce(chunk->lane, &reduction, chunk->run->on_gpu);
    }
    finish_from_captain(chunk);
}

static bool is_leaf(const struct chunk *chunk, unsigned local)
{
    return local % 2 == 1 || local + 1 == chunk->group->mate_count;
}

static void plan_binomial(const struct chunk *chunk)
{
    struct lane *lane = chunk->lane;
    unsigned me = chunk->me, mates = chunk->group->mate_count;
    uint64_t handed_up = lane_tick(lane);
    if (!chunk->run->direct && (is_leaf(chunk, me) || !own_buffers_in_reach(chunk->run)))
        stage_input(chunk, area_of(lane, me, AREA_INPUT), 0, chunk->count);
    for (unsigned distance = 1; !(me & distance) && me + distance < mates; distance *= 2) {
        unsigned child = me + distance;
        bool leaf = is_leaf(chunk, child), last = me == 0 && 2 * distance >= mates;
        struct reduction reduction;
        reduction_begin(&reduction, chunk->group, chunk->count);
        reduction_read(&reduction, distance > 1 ? area_of(lane, me, AREA_PARTIAL) : input_of(chunk, me),
                       distance > 1);
        reduction_read(&reduction, leaf ? input_of(chunk, child) : area_of(lane, child, AREA_PARTIAL), !leaf);
        reduction_write(&reduction, last ? share_of(chunk) : area_of(lane, me, AREA_PARTIAL),
                        !(last && chunk->alone));
        lane_wait(lane, handed_up, 1U << child);
        lane_reduce(lane, &reduction, chunk->run->on_gpu);
    }
    if (me != 0)
        lane_post(lane, handed_up);
    finish_from_captain(chunk);
}

/* Makes the inputs readable, and begins the reduction of this rank's slice. */
static struct span begin_slice(const struct chunk *chunk, struct reduction *reduction)
{
    unsigned mates = chunk->group->mate_count;
    struct span slice = part_of(chunk->count, mates, chunk->me);
    if (!chunk->run->direct) {
        stage_all_but(chunk, area_of(chunk->lane, chunk->me, AREA_INPUT), kept_of(chunk, slice));
        lane_barrier(chunk->lane);
    }
    reduction_begin(reduction, chunk->group, slice.bytes);
    for (unsigned local = 0; local < mates; local++)
        reduction_read(reduction, input_of(chunk, local) + slice.offset * chunk->width, false);
    return slice;
}

static void plan_slices_across(const struct chunk *chunk)
{
    struct reduction reduction;
    struct span slice = begin_slice(chunk, &reduction);
    reduction_write(&reduction, share_of(chunk) + slice.offset * chunk->partial_width, true);
    lane_reduce(chunk->lane, &reduction, chunk->run->on_gpu);
    uint64_t reduced = lane_tick(chunk->lane);
    lane_post(chunk->lane, reduced);
    if (chunk->me == chunk->captain)
        lane_wait(chunk->lane, reduced, all_mates(chunk->group));
    finish_from_captain(chunk);
}

/* Nobody else touches a slice, so there is no scratch and no waiting. */
static void plan_slices_direct(const struct chunk *chunk)
{
    struct reduction reduction;
    uint64_t at = chunk->output_at + begin_slice(chunk, &reduction).offset * chunk->width;
    for (unsigned local = 0; local < chunk->group->mate_count; local++)
        if (wants_result(chunk, local))
            reduction_deliver(&reduction, chunk->run->outputs[local] + at);
    lane_reduce(chunk->lane, &reduction, chunk->run->on_gpu);
}

/* A result replaces the staged inputs that it came from, so each line travels to one core and back. */
static void plan_slices_staged(const struct chunk *chunk)
{
    struct reduction reduction;
    struct span slice = begin_slice(chunk, &reduction), kept = kept_of(chunk, slice);
    uint64_t at = slice.offset * chunk->width;
    for (unsigned local = 0; local < chunk->group->mate_count; local++) {
        if (!wants_result(chunk, local))
            continue;
        if (local == chunk->me && kept.bytes > 0)
            reduction_deliver(&reduction, own_output(chunk) + at);
        else
            reduction_write(&reduction, area_of(chunk->lane, local, AREA_INPUT) + at, false);
    }
    lane_reduce(chunk->lane, &reduction, chunk->run->on_gpu);
    lane_barrier(chunk->lane);
    deliver_all_but(chunk, area_of(chunk->lane, chunk->me, AREA_INPUT), kept);
}

static struct chunk chunk_begin(gpurdma_group *group, struct lane *lane)
{
    const struct signature *signature = &group->run.call->signature;
    return (struct chunk){
        .group = group,
        .lane = lane,
        .run = &group->run,
        .width = reduce_type_bytes(signature->type),
        .partial_width = reduce_partial_bytes(signature->type, signature->op),
        .root = signature->kind == REDUCE ? signature->root : -1,
        .me = group->local,
        .alone = group->node_count == 1,
    };
}

static bool plan_chunk(gpurdma_group *group, struct lane *lane)
{
    const struct run *run = &group->run;
    const struct signature *signature = &run->call->signature;
    uint64_t blocks = signature->kind == REDUCE_SCATTER ? (uint64_t)group->size : 1;
    uint64_t block = run->chunk % blocks, first = run->chunk / blocks * run->chunk_count;
    if (first >= signature->count)
        return false;
    struct chunk chunk = chunk_begin(group, lane);
    chunk.count = MIN(run->chunk_count, signature->count - first);
    chunk.output_at = first * chunk.width;
    chunk.input_at = chunk.output_at + block * block_bytes(signature);
    if (signature->kind == REDUCE_SCATTER)
        chunk.root = (int)block;
    if (run->within == GPURDMA_WITHIN_SLICES)
        chunk.rotation = run->chunk;
    chunk.captain = (unsigned)(chunk.rotation % group->mate_count);

    if (group->mate_count == 1 && !chunk.alone)
        plan_only_rank_of_node(&chunk);
    else if (run->within == GPURDMA_WITHIN_SHARED_BUFFER)
        plan_shared_buffer(&chunk);
    else if (run->within == GPURDMA_WITHIN_BINOMIAL && group->mate_count > 1)
        plan_binomial(&chunk);
    else if (!chunk.alone)
        plan_slices_across(&chunk);
    else if (run->direct)
        plan_slices_direct(&chunk);
    else
        plan_slices_staged(&chunk);
    return true;
}

static void read_posts(struct reduction *reduction, const gpurdma_group *group, uint64_t at, uint64_t count)
{
    reduction_begin(reduction, group, count);
    for (unsigned local = 0; local < group->mate_count; local++)
        reduction_read(reduction, post_of(group, local)->payload + at, false);
}

static uint64_t own_block_at(const gpurdma_group *group)
{
    const struct signature *signature = &group->run.call->signature;
    return signature->kind == REDUCE_SCATTER ? (uint64_t)group->rank * block_bytes(signature) : 0;
}

void reduce_posts(const gpurdma_group *group, void *output)
{
    struct reduction reduction;
    read_posts(&reduction, group, own_block_at(group), group->run.call->signature.count);
    reduction_write(&reduction, output, false);
    reduce_on_host(&reduction);
}

static void plan_small_across(struct chunk *chunk)
{
    const gpurdma_group *group = chunk->group;
    const struct signature *signature = &chunk->run->call->signature;
    chunk->count = signature->count * (signature->kind == REDUCE_SCATTER ? (uint64_t)group->size : 1);
    uint64_t ready = lane_tick(chunk->lane);
    if (group->mate_count == 1) {
        exchange(chunk, post_of(group, 0)->payload, result_of(chunk));
    } else if (chunk->me == chunk->captain) {
        struct reduction reduction;
        read_posts(&reduction, group, 0, chunk->count);
        reduction_write(&reduction, share_of(chunk), true);
        lane_reduce(chunk->lane, &reduction, false);
        exchange(chunk, share_of(chunk), result_of(chunk));
        lane_post(chunk->lane, ready);
    }
    lane_wait(chunk->lane, ready, 1U << chunk->captain);
    deliver(chunk, result_of(chunk) + own_block_at(group), 0, signature->count);
}

/* The posts are the shared buffer. */
static bool plan_small(gpurdma_group *group, struct lane *lane)
{
    uint64_t count = group->run.call->signature.count;
    if (group->run.chunk > 0 || count == 0)
        return false;
    struct chunk chunk = chunk_begin(group, lane);
    if (!chunk.alone) {
        plan_small_across(&chunk);
    } else if (wants_result(&chunk, chunk.me)) {
        uint8_t *area = area_of(lane, chunk.me, AREA_ARRIVALS);
        reduce_posts(group, area);
        deliver(&chunk, area, 0, count);
    }
    return true;
}

static uint64_t elements_in_chunk(const gpurdma_group *group)
{
    const struct run *run = &group->run;
    const struct signature *signature = &run->call->signature;
    if (run->on_gpu && run->direct && run->within == GPURDMA_WITHIN_SLICES && group->node_count == 1)
        return MAX(signature->count, 1);
    uint64_t slots = run->within == GPURDMA_WITHIN_SHARED_BUFFER ? group->widest_node : 1;
    uint64_t count = chunk_bytes(group) / MAX(reduce_partial_bytes(signature->type, signature->op),
                                              reduce_type_bytes(signature->type) * slots);
    /* Then every node's part of a chunk has room among the arrivals. */
    uint64_t unit = 16 * (uint64_t)group->node_count;
    return count - count % (count >= unit ? unit : 16);
}

void plan_reduction(gpurdma_group *group)
{
    struct run *run = &group->run;
    struct gpurdma_algorithm algorithm = choose_algorithm(group, &run->call->signature);
    run->within = algorithm.within;
    run->across = algorithm.across;
    run->chunk_count = elements_in_chunk(group);
    run->plan = run->small ? plan_small : plan_chunk;
}
