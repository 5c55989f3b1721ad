/* The entries of a checked layout: its pages, pieces, grids or fields. Private to this folder. */
#pragma once

#include "proto/layout/layout.h"

/* Whether the layout's pieces follow from strides, rather than being its entries. */
static inline bool is_computed(const struct layout *layout)
{
    return layout && layout->kind >= LAYOUT_GRID;
}

/* Of pages or grids. */
static inline const uint64_t *layout_offsets(const struct layout *layout)
{
    return layout->words + (layout->kind == LAYOUT_GRID ? sizeof(struct grid) / sizeof(uint64_t) : 0);
}

static inline uint64_t record_bytes(const struct layout *layout)
{
    uint64_t bytes = layout_fields(layout)[0].bytes;
    for (size_t i = 1; i < layout->count; i++)
        bytes += layout_fields(layout)[i].bytes;
    return bytes;
}

/* Of each page or grid. */
static inline uint64_t entry_bytes(const struct layout *layout)
{
    uint64_t bytes = layout->unit;
    for (size_t i = 0; layout->kind == LAYOUT_GRID && i < layout_grid(layout)->dim_count; i++)
        bytes *= layout_grid(layout)->dims[i].count;
    return bytes;
}

/* The next four are not for fields, whose bytes are no stretch of the stream. */

static inline uint64_t entry_offset(const struct layout *layout, uint32_t entry)
{
    return layout->kind == LAYOUT_LIST ? layout->words[2 * (size_t)entry] : layout_offsets(layout)[entry];
}

/* The stream position of the entry's first byte; for the entry after the last, the layout's end. */
static inline uint64_t entry_start(const struct layout *layout, uint32_t entry)
{
    if (layout->kind != LAYOUT_LIST)
        return layout->start + entry * entry_bytes(layout);
    return entry ? layout->words[2 * (size_t)entry - 1] : layout->start;
}

static inline uint64_t entry_length(const struct layout *layout, uint32_t entry)
{
    if (layout->kind != LAYOUT_LIST)
        return entry_bytes(layout);
    return layout->words[2 * (size_t)entry + 1] - entry_start(layout, entry);
}

/* The entry that holds a stream position, which must lie in the layout. */
static inline uint32_t entry_at(const struct layout *layout, uint64_t position)
{
    if (layout->kind != LAYOUT_LIST)
        return (position - layout->start) / entry_bytes(layout);
    uint32_t low = 0, high = layout->count - 1;
    while (low < high) {
        uint32_t middle = low + (high - low) / 2;
        if (layout->words[2 * (size_t)middle + 1] <= position)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

struct entries {
    uint32_t first, count;
};

/* Every field counts as touched. */
static inline struct entries entries_touched(struct extent extent, uint64_t size)
{
    const struct layout *layout = extent.layout;
    if (!size || layout->kind == LAYOUT_FIELDS)
        return (struct entries){0, size ? layout->count : 0};
    uint32_t first = entry_at(layout, extent.position);
    return (struct entries){first, entry_at(layout, extent.position + size - 1) + 1 - first};
}
