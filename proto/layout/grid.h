/* Walking the points of a checked LAYOUT_GRID. Private to this folder. */
#pragma once

#include "proto/layout/entries.h"

struct grid_walk {
    struct grid grid; /* simplified, but with at least one dimension */
    uint64_t unit;
    uint64_t index[LAYOUT_DIMS_MAX];
    const uint64_t *entry, *last_entry;
    uint64_t offset; /* of the point at hand */
};

/* Goes to the point that holds the extent's first byte, and returns how far into the point that byte is. */
uint64_t grid_walk_start(struct grid_walk *walk, struct extent extent);
/* Goes on by at most the steps that are left in one dimension. The dimensions inside it must be at their
 * beginning. After the layout's last point the walk repeats the last grid. */
void grid_walk_advance(struct grid_walk *walk, size_t dim, uint64_t steps);

static inline size_t grid_walk_innermost(const struct grid_walk *walk)
{
    return walk->grid.dim_count - 1;
}

/* Counts the step at hand. */
static inline uint64_t grid_walk_steps_left(const struct grid_walk *walk, size_t dim)
{
    return walk->grid.dims[dim].count - walk->index[dim];
}
