/* The entries of a checked layout, whatever its kind. Private to this folder. */
#pragma once

#include "proto/layout/layout.h"

static inline uint64_t entry_offset(const struct layout *layout, uint32_t entry)
{
    return layout->words[layout->kind == LAYOUT_LIST ? 2 * (size_t)entry : entry];
}

/* The stream position of the entry's first byte; for the entry after the last, the layout's end. */
static inline uint64_t entry_start(const struct layout *layout, uint32_t entry)
{
    if (layout->kind == LAYOUT_PAGES)
        return layout->start + entry * layout->unit;
    return entry ? layout->words[2 * (size_t)entry - 1] : layout->start;
}

static inline uint64_t entry_length(const struct layout *layout, uint32_t entry)
{
    if (layout->kind == LAYOUT_PAGES)
        return layout->unit;
    return layout->words[2 * (size_t)entry + 1] - entry_start(layout, entry);
}

/* The entry that holds a stream position, which must lie in the layout. */
static inline uint32_t entry_at(const struct layout *layout, uint64_t position)
{
    if (layout->kind == LAYOUT_PAGES)
        return (position - layout->start) / layout->unit;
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
