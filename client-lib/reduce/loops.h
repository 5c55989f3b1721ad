/* The source of every variant's loops. Its includer defines:
 *
 *   LOOPS           the name of the struct variant
 *   TARGET          the functions' attributes
 *   VECTOR_BYTES    the width of a register; without it, a vector has one element
 *   STREAM(to, v)   optional: a store that skips the cache
 *   HALF_TO_FLOAT(v), FLOAT_TO_HALF(v)   optional: the CPU's own conversions */
#pragma once

#include <string.h>

#include "client-lib/reduce/variant.h"

#ifdef VECTOR_BYTES
#define LANES(type) (VECTOR_BYTES / sizeof(type))
#define VECTORS (FOLD_STEP_BYTES / VECTOR_BYTES)
#else
#define LANES(type) 1
#define VECTORS 1
#endif

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types
#define VECTOR_OF(type, lanes) type __attribute__((vector_size(sizeof(type) * (lanes))))
typedef VECTOR_OF(double, LANES(double)) f64;
typedef VECTOR_OF(float, LANES(float)) f32;
typedef VECTOR_OF(int8_t, LANES(int8_t)) i8;
typedef VECTOR_OF(uint8_t, LANES(uint8_t)) u8;
typedef VECTOR_OF(int32_t, LANES(int32_t)) i32;
typedef VECTOR_OF(uint32_t, LANES(uint32_t)) u32;
typedef VECTOR_OF(int64_t, LANES(int64_t)) i64;
typedef VECTOR_OF(uint64_t, LANES(uint64_t)) u64;
typedef VECTOR_OF(uint16_t, LANES(float)) halves;

#define PREFETCH_BYTES 1024U
#define INLINE static inline __attribute__((always_inline)) TARGET
#define EACH_VECTOR(v) _Pragma("GCC unroll 8") for (size_t v = 0; v < VECTORS; v++)
#define SELECT(bits, mask, yes, no) (((bits)(mask) & (bits)(yes)) | (~(bits)(mask) & (bits)(no)))

/* The two choices differ only for zeros and NaNs, and there the union of their bits is the answer. */
#define FLOAT_OPERATIONS(type, bits, quiet_nan)                                                              \
    INLINE type least_##type(type a, type b)                                                                 \
    {                                                                                                        \
        return (type)(((bits)a & ~(bits)(b < a)) | ((bits)b & ~(bits)(a < b)));                              \
    }                                                                                                        \
    INLINE type canonical_##type(type a)                                                                     \
    {                                                                                                        \
        return (type)SELECT(bits, a == a, a, (bits){0} + (quiet_nan));                                       \
    }

// NOLINTBEGIN(misc-redundant-expression): only a NaN differs from itself
FLOAT_OPERATIONS(f64, u64, 0x7ff8000000000000U)
FLOAT_OPERATIONS(f32, u32, 0x7fc00000U)
// NOLINTEND(misc-redundant-expression)

#define PLAIN_STORE(to, vector) memcpy(to, &(vector), sizeof(vector))
#define UNCHANGED(vector) (vector)
#ifndef STREAM
#define STREAM PLAIN_STORE
#endif

/* A core's own prefetcher stops at each page's end, and is late for stores. Nothing beyond the end is
 * fetched, since another core may be writing there. */
INLINE void prefetch_step(const char *step, size_t bytes, bool has_more)
{
    for (size_t at = 0; has_more && at < bytes; at += STREAM_ALIGNMENT)
        __builtin_prefetch(step + PREFETCH_BYTES + at);
}

/* Memory holds vectors of `stored`, and registers vectors of `type`. All inputs of a step are read before an
 * output is written, so they may be the same memory. */
#define WIDENING_FOLD(name, stored, widen, type, combined, finished, stream)                                 \
    static TARGET void name(const struct fold *given, size_t from_byte, size_t to_byte)                      \
    {                                                                                                        \
        const struct fold fold = *given;                                                                     \
        for (size_t at = from_byte; at < to_byte; at += VECTORS * sizeof(stored)) {                          \
            type all[VECTORS], a, b;                                                                         \
            stored next, results[VECTORS];                                                                   \
            bool has_more = VECTORS > 1 && at + PREFETCH_BYTES < to_byte;                                    \
            const char *input = (const char *)fold.inputs[0] + at;                                           \
            prefetch_step(input, sizeof(results), has_more);                                                 \
            EACH_VECTOR(v) memcpy(&next, input + v * sizeof(next), sizeof(next)), all[v] = widen(next);      \
            for (unsigned i = 1; i < fold.input_count; i++) {                                                \
                input = (const char *)fold.inputs[i] + at;                                                   \
                prefetch_step(input, sizeof(results), has_more);                                             \
                EACH_VECTOR(v)                                                                               \
                memcpy(&next, input + v * sizeof(next), sizeof(next)), a = all[v], b = widen(next),          \
                                                                       all[v] = (type)(combined);            \
            }                                                                                                \
            EACH_VECTOR(v) a = all[v], results[v] = (stored)(finished);                                      \
            for (unsigned i = 0; i < fold.output_count; i++) {                                               \
                char *output = (char *)fold.outputs[i] + at;                                                 \
                prefetch_step(output, sizeof(results), has_more && !(fold.streamed >> i & 1));               \
                if (fold.streamed >> i & 1)                                                                  \
                    EACH_VECTOR(v) stream(output + v * sizeof(next), results[v]);                            \
                else                                                                                         \
                    EACH_VECTOR(v) PLAIN_STORE(output + v * sizeof(next), results[v]);                       \
            }                                                                                                \
        }                                                                                                    \
    }

#define FOLD(name, type, combined, finished)                                                                 \
    WIDENING_FOLD(name, type, UNCHANGED, type, combined, finished, STREAM)

#define FLOAT_FOLDS(type, element)                                                                           \
    FOLD(sum_##type, type, a + b, canonical_##type(a))                                                       \
    FOLD(product_##type, type, (a * b), canonical_##type(a))                                                 \
    FOLD(min_##type, type, least_##type(a, b), canonical_##type(a))                                          \
    FOLD(max_##type, type, -least_##type(-a, -b), canonical_##type(a))                                       \
    FOLD(average_##type, type, a + b, canonical_##type(a / (element)fold.ranks))

/* Signed sums and products are the unsigned ones, which wrap. */
#define INTEGER_FOLDS(signed_type, type)                                                                     \
    FOLD(sum_##type, type, a + b, a)                                                                         \
    FOLD(product_##type, type, (a * b), a)                                                                   \
    FOLD(min_##type, type, SELECT(type, a < b, a, b), a)                                                     \
    FOLD(max_##type, type, SELECT(type, a > b, a, b), a)                                                     \
    FOLD(min_##signed_type, signed_type, SELECT(type, a < b, a, b), a)                                       \
    FOLD(max_##signed_type, signed_type, SELECT(type, a > b, a, b), a)

// NOLINTBEGIN(readability-function-cognitive-complexity,bugprone-branch-clone)
FLOAT_FOLDS(f64, double)
FLOAT_FOLDS(f32, float)
INTEGER_FOLDS(i8, u8)
INTEGER_FOLDS(i32, u32)
INTEGER_FOLDS(i64, u64)
// NOLINTEND(readability-function-cognitive-complexity,bugprone-branch-clone)

#ifndef HALF_TO_FLOAT
#define HALF_TO_FLOAT half_to_float
#define FLOAT_TO_HALF float_to_half

/* A denormal is its mantissa times 2^-24; anything else only has its exponent moved. */
INLINE f32 half_to_float(halves half)
{
    u32 bits = __builtin_convertvector(half, u32), size = bits & 0x7fff;
    u32 normal = (size << 13) + (112U << 23);
    f32 denormal = __builtin_convertvector((i32)size, f32) * 0x1p-24F;
    normal |= (u32)((i32)size >= 0x7c00) & 0x7f800000;
    return (f32)(SELECT(u32, (i32)size < 0x400, denormal, normal) | (bits & 0x8000) << 16);
}

/* Adding 0.5 rounds to a multiple of 2^-24, which is a denormal's mantissa. */
INLINE halves float_to_half(f32 value)
{
    u32 size = (u32)value & 0x7fffffff;
    u32 normal = (size - (112U << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    u32 denormal = (u32)((f32)size + 0.5F) - 0x3f000000;
    u32 beyond = ((u32)((i32)size > 0x7f800000) & 0x200) | 0x7c00;
    u32 bits = SELECT(u32, (i32)size < 113 << 23, denormal, normal);
    bits = SELECT(u32, (i32)size < 143 << 23, bits, beyond);
    return __builtin_convertvector(bits | ((u32)value >> 16 & 0x8000), halves);
}
#endif

#define CONVERT(name, from_type, to_type, converted)                                                         \
    static TARGET void name(void *dst, const void *src, size_t count)                                        \
    {                                                                                                        \
        for (size_t i = 0; i < count / LANES(float); i++) {                                                  \
            from_type a;                                                                                     \
            memcpy(&a, (const char *)src + i * sizeof(a), sizeof(a));                                        \
            to_type result = (to_type)(converted);                                                           \
            memcpy((char *)dst + i * sizeof(result), &result, sizeof(result));                               \
        }                                                                                                    \
    }

#define HALF_LOOPS(name, widen, narrow)                                                                      \
    CONVERT(from_##name, halves, f32, widen(a))                                                              \
    CONVERT(to_##name, f32, halves, narrow(a))                                                               \
    WIDENING_FOLD(sum_##name, halves, widen, f32, a + b, narrow(canonical_f32(a)), PLAIN_STORE)              \
    WIDENING_FOLD(average_##name, halves, widen, f32, a + b, narrow(canonical_f32(a / (float)fold.ranks)),   \
                  PLAIN_STORE)
// NOLINTEND(bugprone-macro-parentheses)

INLINE f32 bfloat_to_float(halves half)
{
    return (f32)(__builtin_convertvector(half, u32) << 16);
}

INLINE halves float_to_bfloat(f32 value)
{
    u32 bits = (u32)value;
    return __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, halves);
}

// NOLINTBEGIN(readability-function-cognitive-complexity,bugprone-branch-clone)
HALF_LOOPS(fp16, HALF_TO_FLOAT, FLOAT_TO_HALF)
HALF_LOOPS(bf16, bfloat_to_float, float_to_bfloat)
// NOLINTEND(readability-function-cognitive-complexity,bugprone-branch-clone)

const struct variant LOOPS = {
    .folds =
        {
            [REDUCE_FP64] = {sum_f64, product_f64, min_f64, max_f64, average_f64},
            [REDUCE_FP32] = {sum_f32, product_f32, min_f32, max_f32, average_f32},
            [REDUCE_FP16] = {sum_fp16, [REDUCE_AVERAGE] = average_fp16},
            [REDUCE_BF16] = {sum_bf16, [REDUCE_AVERAGE] = average_bf16},
            [REDUCE_INT8] = {sum_u8, product_u8, min_i8, max_i8},
            [REDUCE_UINT8] = {sum_u8, product_u8, min_u8, max_u8},
            [REDUCE_INT32] = {sum_u32, product_u32, min_i32, max_i32},
            [REDUCE_UINT32] = {sum_u32, product_u32, min_u32, max_u32},
            [REDUCE_INT64] = {sum_u64, product_u64, min_i64, max_i64},
            [REDUCE_UINT64] = {sum_u64, product_u64, min_u64, max_u64},
        },
    .conversions = {from_fp16, to_fp16, from_bf16, to_bf16},
};
