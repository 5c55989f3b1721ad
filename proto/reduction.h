/* A reduction, as the host and the GPU both carry it out, to the same bits:
 *
 * - The inputs are folded from the first to the last, element by element. Integers wrap.
 * - A partial is a result that will be reduced further. It is not yet rounded or divided, and may be wider
 *   than the data: fp32 for fp16 and bf16, and for an integer average a sum that cannot overflow.
 * - Any other output is final: an average is divided by the ranks (an integer one towards zero), and then the
 *   value is rounded once, to nearest even.
 * - Denormals are kept. In min and max a NaN wins, and -0 is below +0. Every NaN that is written is the
 *   type's positive quiet one without a payload. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* In the order of GPURDMA_FP64 and those after it, and of GPURDMA_SUM and those after it. */
enum reduce_type {
    REDUCE_FP64,
    REDUCE_FP32,
    REDUCE_FP16,
    REDUCE_BF16,
    REDUCE_INT8,
    REDUCE_UINT8,
    REDUCE_INT32,
    REDUCE_UINT32,
    REDUCE_INT64,
    REDUCE_UINT64,
    REDUCE_TYPE_COUNT
};
enum reduce_op { REDUCE_SUM, REDUCE_PRODUCT, REDUCE_MIN, REDUCE_MAX, REDUCE_AVERAGE, REDUCE_OP_COUNT };

#define REDUCE_INPUTS_MAX 16U /* more take several steps, through a partial */
#define REDUCE_OUTPUTS_MAX 16U

/* Only the first input_count and output_count pointers are read. They may have any alignment. An output may
 * be the very same memory as an input whose elements are as wide, and otherwise overlaps none. */
struct reduction {
    uint8_t type, op;
    uint8_t input_count, output_count;        /* at least 1 of each */
    uint16_t partial_inputs, partial_outputs; /* bit i: number i holds partials */
    uint16_t streamed_outputs; /* host only: these will not be read soon, so may skip the cache */
    uint32_t ranks;            /* what a final average is divided by */
    uint64_t count;            /* of elements */
    const void *inputs[REDUCE_INPUTS_MAX];
    void *outputs[REDUCE_OUTPUTS_MAX];
};

static inline unsigned reduce_type_bytes(unsigned type)
{
    static const uint8_t bytes[REDUCE_TYPE_COUNT] = {8, 4, 2, 2, 1, 1, 4, 4, 8, 8};
    return bytes[type];
}

/* At most 16, and at most 4 times the type's. */
static inline unsigned reduce_partial_bytes(unsigned type, unsigned op)
{
    unsigned bytes = reduce_type_bytes(type);
    if (type == REDUCE_FP16 || type == REDUCE_BF16)
        return op == REDUCE_MIN || op == REDUCE_MAX ? bytes : 4;
    if (type < REDUCE_INT8 || op != REDUCE_AVERAGE)
        return bytes;
    return bytes == 1 ? 4 : 2 * bytes;
}

/* If not, a partial is a final value, and it does not matter which of the two an input or output is called.
 */
static inline bool reduce_partials_differ(unsigned type, unsigned op)
{
    return op == REDUCE_AVERAGE || reduce_partial_bytes(type, op) != reduce_type_bytes(type);
}
