#include "proto/layout/grid.h"

bool grid_measure(const struct grid *grid, uint64_t unit, uint64_t *bytes, uint64_t *span)
{
    uint64_t total = unit, end = unit, reach;
    for (size_t i = 0; i < grid->dim_count; i++)
        if (__builtin_mul_overflow(total, grid->dims[i].count, &total) ||
            __builtin_mul_overflow(grid->dims[i].count - 1, grid->dims[i].stride, &reach) ||
            __builtin_add_overflow(end, reach, &end))
            return false;
    *bytes = total;
    *span = end;
    return true;
}

static bool continues(struct dim outer, struct dim inner)
{
    uint64_t length;
    return !__builtin_mul_overflow(inner.count, inner.stride, &length) && outer.stride == length;
}

void grid_simplify(struct grid *grid, uint64_t *unit)
{
    size_t kept = 0;
    for (size_t i = 0; i < grid->dim_count; i++) {
        struct dim dim = grid->dims[i];
        if (dim.count == 1)
            continue;
        if (kept && continues(grid->dims[kept - 1], dim))
            dim.count *= grid->dims[--kept].count;
        grid->dims[kept++] = dim;
    }
    if (kept && grid->dims[kept - 1].stride == *unit)
        *unit *= grid->dims[--kept].count;
    grid->dim_count = kept;
    for (size_t i = kept; i < LAYOUT_DIMS_MAX; i++)
        grid->dims[i] = (struct dim){0};
}

/* Returns the remainder. Most are at a beginning, where the slow division can be left out. */
static uint64_t divide(uint64_t *number, uint64_t divisor)
{
    uint64_t dividend = *number;
    *number = dividend < divisor ? 0 : dividend / divisor; // NOLINT(clang-analyzer-core.DivideZero): checked
    return dividend - *number * divisor;
}

uint64_t grid_walk_start(struct grid_walk *walk, struct extent extent)
{
    const struct layout *layout = extent.layout;
    struct grid *grid = &walk->grid;
    *grid = *layout_grid(layout);
    walk->unit = layout->unit;
    grid_simplify(grid, &walk->unit);
    if (!grid->dim_count)
        grid->dims[grid->dim_count++].count = 1;

    uint64_t rest = extent.position - layout->start, inside = divide(&rest, walk->unit), offset = 0;
    for (size_t i = grid->dim_count; i-- > 0;) {
        walk->index[i] = divide(&rest, grid->dims[i].count);
        offset += walk->index[i] * grid->dims[i].stride;
    }
    walk->entry = layout_offsets(layout) + rest;
    walk->last_entry = layout_offsets(layout) + layout->count - 1;
    walk->offset = *walk->entry + offset;
    return inside;
}

void grid_walk_advance(struct grid_walk *walk, size_t dim, uint64_t steps)
{
    for (size_t i = dim + 1; i-- > 0; steps = 1) {
        struct dim at = walk->grid.dims[i];
        walk->offset += steps * at.stride;
        walk->index[i] += steps;
        if (walk->index[i] < at.count)
            return;
        walk->offset -= at.count * at.stride;
        walk->index[i] = 0;
    }
    if (walk->entry < walk->last_entry)
        walk->entry++;
    walk->offset = *walk->entry;
}
