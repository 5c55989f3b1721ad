/* Transposes. A tile passes through shared memory, so each side is touched in the order of its addresses. */
#pragma once

#include "gpu-agent/kernels/walk.cuh"

/* Element r of the column is at address + r * stride, if the side is regular in this tile. */
struct alignas(16) column {
    uint64_t address;
    uint32_t stride, rows;
};

/* The positions of a tile's first element and of its last, or of something beyond that. */
struct tile {
    uint32_t first, last, columns;
};

struct cell {
    uint32_t row, column;
};

/* Narrower elements would share a bank of the shared memory. */
template <typename T> struct slot_for {
    typedef T type;
};
template <> struct slot_for<uint8_t> {
    typedef uint32_t type;
};
template <> struct slot_for<uint16_t> {
    typedef uint32_t type;
};

DEVICE tile find_tile(const move &move, uint32_t element_bytes)
{
    uint32_t band = blockIdx.x, pitch = move.tiles.pitch.value;
    uint32_t left = (divide(band, move.tiles.per_row) << move.tiles.column_shift) * element_bytes;
    uint32_t first = (band << move.tiles.row_shift) * pitch + left;
    uint32_t columns = smaller(1U << move.tiles.column_shift, (pitch - left) / element_bytes);
    uint64_t last = first + ((uint64_t(1) << move.tiles.row_shift) - 1) * pitch + columns * element_bytes - 1;
    return {first, last < move.size ? uint32_t(last) : move.size - 1, columns};
}

DEVICE bool is_regular(const walk &side, tile tile)
{
    return quotient(tile.first + side.skip, side.period) == quotient(tile.last + side.skip, side.period);
}

DEVICE column find_column(const move &move, const walk &side, uint32_t position)
{
    if (position >= move.size)
        return {0, 0, 0};
    uint32_t rows = quotient(move.size - 1 - position, move.tiles.pitch) + 1;
    uint64_t address = locate(side, position).address;
    uint64_t below = rows > 1 ? locate(side, position + move.tiles.pitch.value).address : address;
    return {address, uint32_t(below - address), rows};
}

/* Threads with neighbouring indexes get neighbours in that side's memory. */
DEVICE cell cell_at(const move &move, const walk &side, uint32_t index)
{
    uint32_t row_shift = move.tiles.row_shift, column_shift = move.tiles.column_shift;
    return {index >> (side.downwards ? 0 : column_shift) & ((1U << row_shift) - 1),
            index >> (side.downwards ? row_shift : 0) & ((1U << column_shift) - 1)};
}

/* A spare slot in each row spreads a column over the banks. */
DEVICE uint32_t slot_of(const move &move, cell cell)
{
    return (cell.row << move.tiles.column_shift) + cell.row + cell.column;
}

/* Calls visit(address, slot) for each of the thread's elements. */
template <typename T, typename Visit>
DEVICE void visit_irregular(const move &move, const walk &side, tile tile, const column *columns,
                            uint32_t thread, Visit visit)
{
#pragma unroll 1
    for (uint32_t index = thread; index < TILE_ELEMENTS(sizeof(T)); index += BLOCK_THREADS) {
        cell cell = cell_at(move, side, index);
        uint32_t position = tile.first + cell.row * move.tiles.pitch.value + cell.column * sizeof(T);
        if (cell.row < columns[cell.column].rows)
            visit(locate(side, position).address, slot_of(move, cell));
    }
}

/* All loads start before the first is needed. */
template <typename T, typename Slot>
DEVICE void read_regular(const move &move, const column *columns, uint32_t thread, Slot *slots)
{
    const uint32_t count = TILE_ELEMENTS(sizeof(T)) / BLOCK_THREADS;
    Slot held[count];
#pragma unroll
    for (uint32_t i = 0; i < count; i++) {
        cell cell = cell_at(move, move.src, thread + i * BLOCK_THREADS);
        column column = columns[cell.column];
        held[i] = cell.row < column.rows ? load<T>(column.address + uint64_t(cell.row) * column.stride) : T();
    }
#pragma unroll
    for (uint32_t i = 0; i < count; i++)
        slots[slot_of(move, cell_at(move, move.src, thread + i * BLOCK_THREADS))] = held[i];
}

template <typename T, typename Slot>
DEVICE void write_regular(const move &move, const column *columns, uint32_t thread, const Slot *slots)
{
#pragma unroll
    for (uint32_t i = 0; i < TILE_ELEMENTS(sizeof(T)) / BLOCK_THREADS; i++) {
        cell cell = cell_at(move, move.dst, thread + i * BLOCK_THREADS);
        column column = columns[cell.column];
        T value = T(slots[slot_of(move, cell)]);
        if (cell.row < column.rows)
            store<T>(column.address + uint64_t(cell.row) * column.stride, value);
    }
}

template <typename T> DEVICE void copy_tile(const move &move)
{
    __shared__ typename slot_for<T>::type slots[TILE_ELEMENTS(sizeof(T)) * 3 / 2]; /* two columns or more */
    __shared__ column columns[2 * TILE_COLUMNS_MAX];
    const column *src_columns = columns, *dst_columns = columns + TILE_COLUMNS_MAX;
    if (blockIdx.x >= move.blocks)
        return;
    tile tile = find_tile(move, sizeof(T));

    each_thread([&](uint32_t thread) {
        uint32_t column = thread % TILE_COLUMNS_MAX;
        if (thread < 2 * TILE_COLUMNS_MAX)
            columns[thread] =
                find_column(move, thread < TILE_COLUMNS_MAX ? move.src : move.dst,
                            column < tile.columns ? tile.first + column * sizeof(T) : move.size);
    });
    __syncthreads();
    each_thread([&](uint32_t thread) {
        if (is_regular(move.src, tile))
            read_regular<T>(move, src_columns, thread, slots);
        else
            visit_irregular<T>(move, move.src, tile, src_columns, thread,
                               [&](uint64_t address, uint32_t slot) { slots[slot] = load<T>(address); });
    });
    __syncthreads();
    each_thread([&](uint32_t thread) {
        if (is_regular(move.dst, tile))
            write_regular<T>(move, dst_columns, thread, slots);
        else
            visit_irregular<T>(move, move.dst, tile, dst_columns, thread,
                               [&](uint64_t address, uint32_t slot) { store<T>(address, T(slots[slot])); });
    });
}
