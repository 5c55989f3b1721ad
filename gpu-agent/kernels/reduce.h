/* What the library tells the reduction kernels. */
#pragma once

#include "proto/reduction.h"

/* X(name, data, sum): one for each type, in their order, and then one for each integer type's average. */
#define REDUCE_KERNELS(X)                                                                                    \
    X(reduce_fp64, double, double)                                                                           \
    X(reduce_fp32, float, float)                                                                             \
    X(reduce_fp16, fp16, float)                                                                              \
    X(reduce_bf16, bf16, float)                                                                              \
    X(reduce_int8, int8_t, int8_t)                                                                           \
    X(reduce_uint8, uint8_t, uint8_t)                                                                        \
    X(reduce_int32, int32_t, int32_t)                                                                        \
    X(reduce_uint32, uint32_t, uint32_t)                                                                     \
    X(reduce_int64, int64_t, int64_t)                                                                        \
    X(reduce_uint64, uint64_t, uint64_t)                                                                     \
    X(average_int8, int8_t, int32_t)                                                                         \
    X(average_uint8, uint8_t, uint32_t)                                                                      \
    X(average_int32, int32_t, int64_t)                                                                       \
    X(average_uint32, uint32_t, uint64_t)                                                                    \
    X(average_int64, int64_t, __int128_t)                                                                    \
    X(average_uint64, uint64_t, __uint128_t)

#define REDUCE_THREADS 256U
#define REDUCE_VECTOR_BYTES 16U

/* After head elements, every pointer is aligned for that many vectors of data. The rest go one by one. */
struct reduce_launch {
    struct reduction reduction;
    uint64_t head, vectors;
};
