#include "client-lib/reduce/averages.h"

#include <string.h>

// NOLINTBEGIN(bugprone-macro-parentheses,bugprone-signed-char-misuse,cert-str34-c)
#define STEPS(type, wide)                                                                                    \
    static void widen_##type(void *dst, const void *src, size_t count)                                       \
    {                                                                                                        \
        for (size_t i = 0; i < count; i++) {                                                                 \
            type value;                                                                                      \
            memcpy(&value, (const char *)src + i * sizeof(type), sizeof(type));                              \
            ((wide *)dst)[i] = value;                                                                        \
        }                                                                                                    \
    }                                                                                                        \
    static void divide_##type(void *dst, const void *sums, size_t count, uint32_t ranks)                     \
    {                                                                                                        \
        for (size_t i = 0; i < count; i++)                                                                   \
            ((type *)dst)[i] = (type)(((const wide *)sums)[i] / (wide)ranks);                                \
    }

STEPS(int8_t, int32_t)
STEPS(uint8_t, uint32_t)
STEPS(int32_t, int64_t)
STEPS(uint32_t, uint64_t)
STEPS(int64_t, __int128_t)
STEPS(uint64_t, __uint128_t)
// NOLINTEND(bugprone-macro-parentheses,bugprone-signed-char-misuse,cert-str34-c)

const struct integer_average integer_averages[REDUCE_TYPE_COUNT] = {
    [REDUCE_INT8] = {widen_int8_t, divide_int8_t},    [REDUCE_UINT8] = {widen_uint8_t, divide_uint8_t},
    [REDUCE_INT32] = {widen_int32_t, divide_int32_t}, [REDUCE_UINT32] = {widen_uint32_t, divide_uint32_t},
    [REDUCE_INT64] = {widen_int64_t, divide_int64_t}, [REDUCE_UINT64] = {widen_uint64_t, divide_uint64_t},
};

void sum_128_bits(const struct fold *fold, size_t from_byte, size_t to_byte)
{
    for (size_t at = from_byte; at < to_byte; at += sizeof(__uint128_t)) {
        __uint128_t sum = 0, value;
        for (unsigned i = 0; i < fold->input_count; i++) {
            memcpy(&value, (const char *)fold->inputs[i] + at, sizeof(value));
            sum += value;
        }
        for (unsigned i = 0; i < fold->output_count; i++)
            memcpy((char *)fold->outputs[i] + at, &sum, sizeof(sum));
    }
}
