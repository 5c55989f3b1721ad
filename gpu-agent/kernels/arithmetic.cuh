/* The arithmetic that proto/reduction.h describes, for one element. */
#pragma once

#include <string.h>
#include <type_traits>

#include "gpu-agent/kernels/device.cuh"
#include "proto/reduction.h"

struct fp16 {
    uint16_t bits;
};

struct bf16 {
    uint16_t bits;
};

template <typename To, typename From> DEVICE To same_bits(From from)
{
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, &from, sizeof(to));
    return to;
}

template <typename Data, typename Sum> DEVICE void widen(Data data, Sum &sum)
{
    sum = data;
}

DEVICE void widen(bf16 data, float &sum)
{
    sum = same_bits<float>(uint32_t(data.bits) << 16);
}

/* Multiplying moves the exponent, and makes a denormal normal. */
DEVICE void widen(fp16 data, float &sum)
{
    uint32_t size = data.bits & 0x7fffU, moved = size << 13 | (data.bits & 0x8000U) << 16;
    sum = size >= 0x7c00 ? same_bits<float>(moved | 0x7f800000) : same_bits<float>(moved) * 0x1p112F;
}

/* These take canonical NaNs only. */
template <typename Sum, typename Data> DEVICE void narrow(Sum sum, Data &data)
{
    data = Data(sum);
}

DEVICE void narrow(float sum, bf16 &data)
{
    uint32_t bits = same_bits<uint32_t>(sum);
    data.bits = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

/* Adding 0.5 rounds to a multiple of 2^-24, which is a denormal's mantissa. */
DEVICE void narrow(float sum, fp16 &data)
{
    uint32_t bits = same_bits<uint32_t>(sum), size = bits & 0x7fffffff;
    uint32_t normal = (size - (112U << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    uint32_t denormal = same_bits<uint32_t>(same_bits<float>(size) + 0.5F) - 0x3f000000;
    uint32_t beyond = size > 0x7f800000 ? 0x7e00 : 0x7c00;
    data.bits = (size < 113U << 23 ? denormal : size < 143U << 23 ? normal : beyond) | (bits >> 16 & 0x8000);
}

template <typename Sum>
using bits_of = std::conditional_t<sizeof(Sum) <= 4, uint32_t,
                                   std::conditional_t<sizeof(Sum) == 8, uint64_t, __uint128_t>>;

template <typename Sum> DEVICE Sum canonical(Sum sum)
{
    if constexpr (std::is_floating_point_v<Sum>)
        return sum == sum ? sum
                          : same_bits<Sum>(bits_of<Sum>(sizeof(Sum) == 4 ? 0x7fc00000 : 0x7ff8ULL << 48));
    else
        return sum;
}

/* Neither is greater only among zeros and NaNs, and there the union of their bits is the answer. */
template <typename Sum> DEVICE Sum least(Sum a, Sum b)
{
    using Bits = bits_of<Sum>;
    return same_bits<Sum>((b < a ? 0 : same_bits<Bits>(a)) | (a < b ? 0 : same_bits<Bits>(b)));
}

template <reduce_op op, typename Sum> DEVICE Sum combine(Sum a, Sum b)
{
    using Bits = bits_of<Sum>;
    if constexpr (std::is_floating_point_v<Sum>)
        return op == REDUCE_SUM       ? a + b
               : op == REDUCE_PRODUCT ? a * b
               : op == REDUCE_MIN     ? least(a, b)
                                      : -least(-a, -b);
    else if constexpr (op == REDUCE_SUM || op == REDUCE_PRODUCT)
        return Sum(op == REDUCE_SUM ? Bits(a) + Bits(b) : Bits(a) * Bits(b));
    else
        return (a < b) == (op == REDUCE_MIN) ? a : b;
}
