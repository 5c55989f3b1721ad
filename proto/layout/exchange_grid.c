#include "proto/layout/exchange.h"
#include "proto/layout/grid.h"
#include "proto/layout/transpose.h"

#define SLICE_MIN 32 /* shorter points are left to the hardware's prefetching, which follows a stride */
#define NO_DIM LAYOUT_DIMS_MAX

static void exchange_rows(char *base, struct grid_walk *walk, char *packed, uint64_t points,
                          enum direction direction)
{
    size_t innermost = grid_walk_innermost(walk), unit = walk->unit;
    while (points) {
        uint64_t count = MIN(points, grid_walk_steps_left(walk, innermost));
        exchange_row(
            (struct row){base + walk->offset, packed, walk->grid.dims[innermost].stride, unit, unit, count},
            direction);
        grid_walk_advance(walk, innermost, count);
        packed += count * unit;
        points -= count;
    }
}

static inline void step(struct grid_walk *walk, size_t innermost)
{
    if (likely(grid_walk_steps_left(walk, innermost) > 1)) {
        walk->index[innermost]++;
        walk->offset += walk->grid.dims[innermost].stride;
    } else {
        grid_walk_advance(walk, innermost, 1);
    }
}

/* A second walk runs ahead and prefetches, also across rows and pages. */
static void exchange_slices(char *base, struct grid_walk *walk, char *packed, uint64_t points,
                            enum direction direction)
{
    size_t innermost = grid_walk_innermost(walk), unit = walk->unit;
    bool prefetch = direction != SCATTER_STREAMING || unit < STREAMING_MIN;
    struct grid_walk ahead = *walk;
    for (size_t i = 0; prefetch && i < PREFETCH_PIECES; i++)
        step(&ahead, innermost);
    for (; points; points--, packed += unit) {
        if (prefetch) {
            prefetch_piece(base, ahead.offset, unit);
            step(&ahead, innermost);
        }
        exchange_piece(base + walk->offset, packed, unit, direction);
        step(walk, innermost);
    }
}

static void exchange_points(char *base, struct grid_walk *walk, char *packed, uint64_t points,
                            enum direction direction)
{
    if (walk->unit < SLICE_MIN)
        exchange_rows(base, walk, packed, points, direction);
    else if (points)
        exchange_slices(base, walk, packed, points, direction);
}

/* The grid is a transposition if an outer dimension runs along the region's bytes. One step in it is a row of
 * the packed matrix, and the points inside that step begin the columns. */
static size_t transposed_dim(const struct grid_walk *walk)
{
    for (size_t dim = grid_walk_innermost(walk); is_transposable(walk->unit) && dim-- > 0;)
        if (walk->grid.dims[dim].stride == walk->unit)
            return dim;
    return NO_DIM;
}

/* Leaves the walk where it is. */
static void transpose_rows(char *base, struct grid_walk walk, struct matrix matrix, enum direction direction)
{
    size_t innermost = grid_walk_innermost(&walk);
    char *columns[TRANSPOSE_COLUMNS_MAX];
    matrix.columns = columns;
    for (uint64_t left = matrix.pitch / matrix.size; left; left -= matrix.column_count) {
        matrix.column_count = MIN(left, TRANSPOSE_COLUMNS_MAX);
        for (size_t i = 0; i < matrix.column_count; i++, step(&walk, innermost)) {
            columns[i] = base + walk.offset;
            prefetch_piece(base, walk.offset, matrix.row_count * matrix.size);
        }
        transpose(&matrix, direction);
        matrix.packed += matrix.column_count * matrix.size;
    }
}

static void exchange_transposed(char *base, struct grid_walk *walk, size_t dim, char *packed, uint64_t points,
                                enum direction direction)
{
    uint64_t row_points = 1, passed = 0, unit = walk->unit;
    for (size_t i = walk->grid.dim_count - 1; i > dim; i--) {
        passed += walk->index[i] * row_points;
        row_points *= walk->grid.dims[i].count;
    }
    uint64_t head = passed ? MIN(points, row_points - passed) : 0;
    exchange_rows(base, walk, packed, head, direction);
    packed += head * unit;
    for (points -= head; points >= 2 * row_points;) {
        uint64_t rows = MIN(points / row_points, grid_walk_steps_left(walk, dim));
        transpose_rows(
            base, *walk,
            (struct matrix){.packed = packed, .pitch = row_points * unit, .row_count = rows, .size = unit},
            direction);
        grid_walk_advance(walk, dim, rows);
        packed += rows * row_points * unit;
        points -= rows * row_points;
    }
    exchange_rows(base, walk, packed, points, direction);
}

void exchange_grid(char *base, struct extent extent, char *packed, uint64_t size, enum direction direction)
{
    struct grid_walk walk;
    uint64_t skipped = grid_walk_start(&walk, extent), unit = walk.unit;
    if (skipped) {
        uint64_t head = MIN(size, unit - skipped);
        exchange_piece(base + walk.offset + skipped, packed, head, direction);
        step(&walk, grid_walk_innermost(&walk));
        packed += head;
        size -= head;
    }
    uint64_t points = size / unit, tail = size % unit;
    size_t dim = transposed_dim(&walk);
    if (dim == NO_DIM)
        exchange_points(base, &walk, packed, points, direction);
    else
        exchange_transposed(base, &walk, dim, packed, points, direction);
    if (tail)
        exchange_piece(base + walk.offset, packed + points * unit, tail, direction);
}
