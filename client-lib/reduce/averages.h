/* The steps of an integer average, whose partials are sums in a wider type. */
#pragma once

#include "client-lib/reduce/variant.h"

struct integer_average {
    convert_loop *widen;
    void (*divide)(void *dst, const void *sums, size_t count, uint32_t ranks);
};

extern const struct integer_average integer_averages[REDUCE_TYPE_COUNT];

void sum_128_bits(const struct fold *fold, size_t from_byte, size_t to_byte);
