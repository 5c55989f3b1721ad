/* Turns the running collective into steps, chunk by chunk. */
#pragma once

#include "client-lib/groups/group.h"

static inline bool is_reduction(unsigned kind)
{
    return kind == ALLREDUCE || kind == REDUCE || kind == REDUCE_SCATTER;
}

/* Whether what a rank receives overwrites what it has yet to send. */
static inline bool swaps_blocks(const struct collective_call *call)
{
    return call->in_place && (call->signature.kind == ALLTOALL || call->signature.kind == ALLTOALLV);
}

static inline uint64_t block_bytes(const struct signature *signature)
{
    return signature->count * reduce_type_bytes(signature->type);
}

static inline uint8_t *area_of(const struct lane *lane, unsigned local, enum area area)
{
    const struct run *run = &lane->group->run;
    uint64_t number = (uint64_t)lane->index * AREA_COUNT + area;
    return run->on_gpu ? run->scratch[local] + number * GPU_AREA_BYTES
                       : (uint8_t *)lane->group->mates[local].page + PAGE_BYTES + number * HOST_AREA_BYTES;
}

/* Whether the CPU or the kernels, whichever do this collective's work, can use this rank's own buffers. */
static inline bool own_buffers_in_reach(const struct run *run)
{
    return run->on_gpu || !(run->input_on_gpu || run->output_on_gpu);
}

/* A reduction of the running collective's type, without inputs and outputs. */
static inline void reduction_begin(struct reduction *reduction, const gpurdma_group *group, uint64_t count)
{
    const struct signature *signature = &group->run.call->signature;
    reduction->type = signature->type;
    reduction->op = signature->op;
    reduction->ranks = (uint32_t)group->size;
    reduction->count = count;
    reduction->input_count = reduction->output_count = 0;
    reduction->partial_inputs = reduction->partial_outputs = reduction->streamed_outputs = 0;
}

static inline void reduction_read(struct reduction *reduction, const void *input, bool partial)
{
    reduction->partial_inputs |= (uint16_t)(partial << reduction->input_count);
    reduction->inputs[reduction->input_count++] = input;
}

static inline void reduction_write(struct reduction *reduction, void *output, bool partial)
{
    reduction->partial_outputs |= (uint16_t)(partial << reduction->output_count);
    reduction->outputs[reduction->output_count++] = output;
}

/* Into a caller's output. */
static inline void reduction_deliver(struct reduction *reduction, void *output)
{
    reduction->streamed_outputs |= (uint16_t)(1U << reduction->output_count);
    reduction_write(reduction, output, false);
}

/* Part number `index` of count elements that are cut into `parts`. The last ones may be empty. */
static inline struct span part_of(uint64_t count, unsigned parts, unsigned index)
{
    uint64_t each = roundup(howmany(count, parts), 16);
    uint64_t first = MIN(each * index, count);
    return (struct span){first, MIN(each, count - first)};
}

/* collectives.c */
struct buffer_sizes {
    uint64_t output, input;
};

/* Of any rank, in any collective but an alltoallv. */
struct buffer_sizes buffer_sizes_of(const gpurdma_group *group, const struct signature *signature, int rank);
int check_type(unsigned type);

/* choice.c */
bool is_small(const gpurdma_group *group, const struct signature *signature);
struct gpurdma_algorithm choose_algorithm(const gpurdma_group *group, const struct signature *signature);
/* The most bytes that one chunk may take of an area. */
uint64_t chunk_bytes(const gpurdma_group *group);

/* within.c and moves.c set run.plan. */
void plan_reduction(gpurdma_group *group);
void plan_move(gpurdma_group *group);
/* The whole of a small reduction on one node, into host memory. */
void reduce_posts(const gpurdma_group *group, void *output);

/* across.c. A chunk's captains are one rank of each node, who exchange it. */
struct exchange {
    uint64_t count;
    uint64_t rotation; /* a node's captain is its rank of this number, modulo its size */
    int root;          /* the only rank that needs the result, or -1 */
    /* This node's share: partials, unless it has only one rank. */
    const uint8_t *share;
    uint8_t *result;
    /* Optional, for GPURDMA_ACROSS_BANDWIDTH: the caller's buffers, for the part that this node folds. It is
     * read from the input instead of the share, and written to the output too. */
    const uint8_t *input;
    uint8_t *output;
};

static inline int captain_of(const gpurdma_group *group, unsigned node, uint64_t rotation)
{
    return node_rank(group, node, (unsigned)(rotation % group->nodes[node].size));
}

/* Whether the nodes swap their whole shares. Each then folds all of the chunk, into the output if there is
 * one and else into the result. */
bool exchange_swaps(const gpurdma_group *group);
void exchange_across(struct lane *lane, const struct exchange *exchange);
/* Ends on no rank before every rank has reached it, in the same collective. */
void barrier_across(struct lane *lane);
