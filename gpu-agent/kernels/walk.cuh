/* From a position in a move to its address. */
#pragma once

#include "gpu-agent/kernels/device.cuh"
#include "gpu-agent/kernels/moves.h"

struct run {
    uint64_t address;
    uint32_t bytes; /* that are contiguous from there */
};

DEVICE uint32_t smaller(uint32_t a, uint32_t b)
{
    return a < b ? a : b;
}

DEVICE uint32_t quotient(uint32_t x, const divisor &by)
{
    return uint32_t(uint64_t(x << 1) * by.multiplier >> 32) >> by.shift;
}

/* Returns the remainder. */
DEVICE uint32_t divide(uint32_t &x, const divisor &by)
{
    uint32_t whole = x;
    x = quotient(x, by);
    return whole - x * by.value;
}

DEVICE run locate_in_levels(const walk &side, uint32_t x)
{
    if (!side.level_count)
        return {side.base + x, MOVE_BYTES_MAX};
    uint32_t inside = divide(x, side.levels[0].count);
    uint64_t address = side.base + inside;
#pragma unroll 1
    for (uint32_t i = 1; i < side.level_count; i++)
        address += divide(x, side.levels[i].count) * side.levels[i].stride;
    address += side.kind == WALK_PAGED ? load<uint64_t>(side.table + x * sizeof(uint64_t)) : x * side.stride;
    return {address, side.levels[0].count.value - inside};
}

DEVICE run locate_in_pieces(const walk &side, uint32_t x)
{
    uint32_t record = x, low = 0, high = side.piece_count - 1;
    if (side.kind == WALK_FIELDS)
        x = divide(record, side.levels[0].count);
    while (low < high) {
        uint32_t middle = (low + high) / 2;
        if (load<uint32_t>(side.table + middle * sizeof(walk_piece)) <= x)
            low = middle + 1;
        else
            high = middle;
    }
    uint64_t piece = side.table + low * sizeof(walk_piece);
    uint64_t strides = side.table + side.piece_count * sizeof(walk_piece);
    uint64_t address = side.base + load<uint64_t>(piece + sizeof(uint64_t)) + x;
    if (side.kind == WALK_FIELDS)
        address += record * load<uint64_t>(strides + low * sizeof(uint64_t));
    return {address, load<uint32_t>(piece) - x};
}

DEVICE run locate(const walk &side, uint32_t position)
{
    uint32_t x = position + side.skip;
    return side.kind < WALK_LIST ? locate_in_levels(side, x) : locate_in_pieces(side, x);
}
