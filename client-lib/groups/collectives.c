/* The public collectives: each checks its arguments, and describes itself to the driver. */
#include <stdlib.h>
#include <string.h>

#include "client-lib/groups/plans.h"

#define BUFFER_BYTES_MAX (1ULL << 56)

struct arguments {
    enum collective kind;
    void *output;
    const void *input;
    size_t count;
    unsigned type, operation;
    int root;
};

/* How many blocks a buffer has. */
enum extent_in_blocks { ONE, ALL, ONE_AT_ROOT, ALL_AT_ROOT };

static const struct {
    uint8_t output, input;
} shapes[COLLECTIVE_COUNT] = {
    [ALLREDUCE] = {ONE, ONE},         [REDUCE] = {ONE_AT_ROOT, ONE}, [REDUCE_SCATTER] = {ONE, ALL},
    [BROADCAST] = {ONE, ONE_AT_ROOT}, [ALLGATHER] = {ALL, ONE},      [GATHER] = {ALL_AT_ROOT, ONE},
    [SCATTER] = {ONE, ALL_AT_ROOT},   [ALLTOALL] = {ALL, ALL},
};

static inline uint64_t blocks_in(const gpurdma_group *group, unsigned extent, bool at_root)
{
    if ((extent == ONE_AT_ROOT || extent == ALL_AT_ROOT) && !at_root)
        return 0;
    return extent == ALL || extent == ALL_AT_ROOT ? (uint64_t)group->size : 1;
}

struct buffer_sizes buffer_sizes_of(const gpurdma_group *group, const struct signature *signature, int rank)
{
    bool at_root = rank == signature->root;
    return (struct buffer_sizes){
        .output = block_bytes(signature) * blocks_in(group, shapes[signature->kind].output, at_root),
        .input = block_bytes(signature) * blocks_in(group, shapes[signature->kind].input, at_root),
    };
}

int check_type(unsigned type)
{
    if (unlikely(type < GPURDMA_FP64 || type > GPURDMA_UINT64))
        return fail(-EINVAL, "the type %u is unknown; use one of GPURDMA_FP64 to GPURDMA_UINT64", type);
    return 0;
}

static inline int check_buffer(const void *buffer, uint64_t bytes, const char *name)
{
    if (unlikely(bytes > 0 && !buffer))
        return fail_null(name);
    if (unlikely(!range_fits((uintptr_t)buffer, bytes, UINTPTR_MAX)))
        return fail(-ERANGE, "the %s overflows the address space; check the count", name);
    return 0;
}

static inline bool overlap(const void *a, uint64_t a_bytes, const void *b, uint64_t b_bytes)
{
    return a_bytes > 0 && b_bytes > 0 && (uintptr_t)a < (uintptr_t)b + b_bytes &&
           (uintptr_t)b < (uintptr_t)a + a_bytes;
}

static inline int check_buffers(const struct collective_call *call)
{
    int status = check_buffer(call->output, call->output_bytes, "output");
    return status < 0 ? status : check_buffer(call->input, call->input_bytes, "input");
}

static int fail_overlap(void)
{
    return fail(-EINVAL, "the input and the output overlap, but not in this collective's way of working in "
                         "place; see gpurdma/groups.h");
}

static inline int check_overlap(const gpurdma_group *group, struct collective_call *call)
{
    call->in_place = overlap(call->output, call->output_bytes, call->input, call->input_bytes);
    if (!call->in_place)
        return 0;
    uint64_t own = (uint64_t)group->rank * MIN(call->output_bytes, call->input_bytes);
    const uint8_t *output = call->output + (call->output_bytes > call->input_bytes ? own : 0);
    const uint8_t *input = call->input + (call->input_bytes > call->output_bytes ? own : 0);
    return output == input ? 0 : fail_overlap();
}

static inline int check_arguments(const gpurdma_group *group, const struct arguments *given)
{
    int status = group_check(group);
    if (status < 0 || (status = check_type(given->type)) < 0 ||
        (status = group_check_rank(group, given->root)) < 0)
        return status;
    if (unlikely(given->operation < GPURDMA_SUM || given->operation > GPURDMA_AVERAGE))
        return fail(-EINVAL, "the operation %u is unknown; use one of GPURDMA_SUM to GPURDMA_AVERAGE",
                    given->operation);
    if (unlikely(given->count > BUFFER_BYTES_MAX / GPURDMA_RANKS_MAX))
        return fail(-ERANGE, "%zu elements are more than any memory holds; check the count", given->count);
    return 0;
}

static inline __attribute__((always_inline)) int submit(gpurdma_group *group, struct arguments given,
                                                        const struct gpurdma_copy_opts *opts,
                                                        gpurdma_request *request)
{
    int status = check_arguments(group, &given);
    if (status < 0)
        return status;
    struct collective_call call = {
        .signature = {.count = given.count,
                      .root = (uint16_t)given.root,
                      .kind = (uint8_t)given.kind,
                      .type = (uint8_t)(given.type - GPURDMA_FP64),
                      .op = (uint8_t)(given.operation - GPURDMA_SUM)},
        .output = given.output,
        .input = given.input,
    };
    struct buffer_sizes sizes = buffer_sizes_of(group, &call.signature, group->rank);
    call.output_bytes = sizes.output;
    call.input_bytes = sizes.input;
    if ((status = check_buffers(&call)) < 0 || (status = check_overlap(group, &call)) < 0)
        return status;
    return group_submit(group, &call, opts, request);
}

int gpurdma_allreduce(gpurdma_group *group, void *output, const void *input, size_t count, unsigned type,
                      unsigned operation, const struct gpurdma_copy_opts *opts, gpurdma_request *request)
{
    return submit(group, (struct arguments){ALLREDUCE, output, input, count, type, operation, 0}, opts,
                  request);
}

int gpurdma_reduce(gpurdma_group *group, void *output, const void *input, size_t count, unsigned type,
                   unsigned operation, int root, const struct gpurdma_copy_opts *opts,
                   gpurdma_request *request)
{
    return submit(group, (struct arguments){REDUCE, output, input, count, type, operation, root}, opts,
                  request);
}

int gpurdma_reduce_scatter(gpurdma_group *group, void *output, const void *input, size_t count, unsigned type,
                           unsigned operation, const struct gpurdma_copy_opts *opts, gpurdma_request *request)
{
    return submit(group, (struct arguments){REDUCE_SCATTER, output, input, count, type, operation, 0}, opts,
                  request);
}

int gpurdma_broadcast(gpurdma_group *group, void *output, const void *input, size_t count, unsigned type,
                      int root, const struct gpurdma_copy_opts *opts, gpurdma_request *request)
{
    return submit(group, (struct arguments){BROADCAST, output, input, count, type, GPURDMA_SUM, root}, opts,
                  request);
}

int gpurdma_allgather(gpurdma_group *group, void *output, const void *input, size_t count, unsigned type,
                      const struct gpurdma_copy_opts *opts, gpurdma_request *request)
{
    return submit(group, (struct arguments){ALLGATHER, output, input, count, type, GPURDMA_SUM, 0}, opts,
                  request);
}

int gpurdma_gather(gpurdma_group *group, void *output, const void *input, size_t count, unsigned type,
                   int root, const struct gpurdma_copy_opts *opts, gpurdma_request *request)
{
    return submit(group, (struct arguments){GATHER, output, input, count, type, GPURDMA_SUM, root}, opts,
                  request);
}

int gpurdma_scatter(gpurdma_group *group, void *output, const void *input, size_t count, unsigned type,
                    int root, const struct gpurdma_copy_opts *opts, gpurdma_request *request)
{
    return submit(group, (struct arguments){SCATTER, output, input, count, type, GPURDMA_SUM, root}, opts,
                  request);
}

int gpurdma_alltoall(gpurdma_group *group, void *output, const void *input, size_t count, unsigned type,
                     const struct gpurdma_copy_opts *opts, gpurdma_request *request)
{
    return submit(group, (struct arguments){ALLTOALL, output, input, count, type, GPURDMA_SUM, 0}, opts,
                  request);
}

int gpurdma_barrier(gpurdma_group *group, const struct gpurdma_copy_opts *opts, gpurdma_request *request)
{
    int status = group_check(group);
    if (status < 0)
        return status;
    return group_submit(group, &(struct collective_call){.signature.kind = BARRIER}, opts, request);
}

static int read_blocks(const gpurdma_group *group, const size_t *counts, const size_t *offsets,
                       uint64_t width, struct span *blocks, uint64_t *extent)
{
    uint64_t next = 0;
    for (int rank = 0; rank < group->size; rank++) {
        uint64_t first = offsets && counts[rank] ? offsets[rank] : next;
        if (!range_fits(first, counts[rank], BUFFER_BYTES_MAX / width))
            return fail(-ERANGE, "the block of rank %d ends beyond any memory; check its count and offset",
                        rank);
        next = first + counts[rank];
        blocks[rank] = (struct span){counts[rank] ? first * width : 0, counts[rank] * width};
        *extent = MAX(*extent, next * width);
    }
    return 0;
}

static int check_blocks(const gpurdma_group *group, struct collective_call *call)
{
    const struct span *outputs = call->blocks, *inputs = call->blocks + group->size;
    if (outputs[group->rank].bytes != inputs[group->rank].bytes)
        return fail(-EINVAL,
                    "rank %d has different counts for its own block on the two sides; make them equal",
                    group->rank);
    int status = check_buffers(call);
    if (status < 0 || !overlap(call->output, call->output_bytes, call->input, call->input_bytes))
        return status;
    call->in_place =
        call->output == call->input && memcmp(outputs, inputs, (size_t)group->size * sizeof(*inputs)) == 0;
    for (int to = 0; to < group->size && !call->in_place; to++)
        for (int from = 0; from < group->size; from++)
            if (overlap(call->output + outputs[from].offset, outputs[from].bytes,
                        call->input + inputs[to].offset, inputs[to].bytes))
                return fail_overlap();
    return 0;
}

int gpurdma_alltoallv(gpurdma_group *group, void *output, const size_t *output_counts,
                      const size_t *output_offsets, const void *input, const size_t *input_counts,
                      const size_t *input_offsets, unsigned type, const struct gpurdma_copy_opts *opts,
                      gpurdma_request *request)
{
    int status = group_check(group);
    if (status < 0 || (status = check_type(type)) < 0)
        return status;
    if (!output_counts || !input_counts)
        return fail_null(output_counts ? "input_counts" : "output_counts");
    struct collective_call call = {
        .signature = {.kind = ALLTOALLV, .type = (uint8_t)(type - GPURDMA_FP64)},
        .output = output,
        .input = input,
        .blocks = calloc(2 * (size_t)group->size, sizeof(struct span)),
    };
    if (!call.blocks)
        return fail_memory();
    uint64_t width = reduce_type_bytes(call.signature.type);
    status = read_blocks(group, output_counts, output_offsets, width, call.blocks, &call.output_bytes);
    if (status == 0)
        status = read_blocks(group, input_counts, input_offsets, width, call.blocks + group->size,
                             &call.input_bytes);
    if (status == 0)
        status = check_blocks(group, &call);
    if (status == 0)
        status = group_submit(group, &call, opts, request);
    if (status < 0)
        free(call.blocks);
    return status;
}
