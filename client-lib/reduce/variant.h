/* The loops that exist once for each instruction set. */
#pragma once

#include "proto/basics.h"
#include "proto/reduction.h"

/* Loops with vectors take multiples of these; the scalar ones take what is left. */
#define FOLD_STEP_BYTES 128U
#define CONVERT_STEP 16U
#define STREAM_ALIGNMENT 64U

/* Inputs and outputs that all have one type. */
struct fold {
    const void *const *inputs;
    void *const *outputs;
    unsigned input_count, output_count;
    unsigned streamed; /* a bit for each output that skips the cache; it is aligned where the loop begins */
    uint32_t ranks;
};

typedef void fold_loop(const struct fold *fold, size_t from_byte, size_t to_byte);
typedef void convert_loop(void *dst, const void *src, size_t count);

enum conversion { FROM_FP16, TO_FP16, FROM_BF16, TO_BF16, CONVERSION_COUNT };

struct variant {
    fold_loop *folds[REDUCE_TYPE_COUNT][REDUCE_OP_COUNT]; /* the rarer ones are missing */
    convert_loop *conversions[CONVERSION_COUNT];          /* to and from fp32, whose NaNs are canonical */
};

extern const struct variant scalar_loops, portable_loops, avx2_loops, avx512_loops;
