/* Checking untrusted extents. */
#include "proto/layout/entries.h"

typedef uint64_t word_pair __attribute__((vector_size(16), aligned(8), may_alias));

static enum cause check_header(const struct layout *layout)
{
    if (layout->kind < LAYOUT_PAGES || layout->kind > LAYOUT_FIELDS)
        return CAUSE_INVALID;
    uint32_t max = layout->kind == LAYOUT_FIELDS ? LAYOUT_FIELDS_MAX : LAYOUT_ENTRIES_MAX;
    return layout->count > max ? CAUSE_TOO_BIG : CAUSE_NONE;
}

/* A word above max sets the top bit of itself or of max - word. That needs no 64-bit comparison, which
 * baseline vector units lack. The plain loop settles the last few words, and all once a top bit was seen. */
static bool all_at_most(const uint64_t *words, size_t count, uint64_t max)
{
    const word_pair *pairs = (const word_pair *)words;
    word_pair seen = {0, 0};
    size_t done = 0;
    for (; done + 8 <= count; done += 8, pairs += 4)
        seen |= ((pairs[0] | (max - pairs[0])) | (pairs[1] | (max - pairs[1]))) |
                ((pairs[2] | (max - pairs[2])) | (pairs[3] | (max - pairs[3])));
    for (size_t i = (seen[0] | seen[1]) >> 63 ? 0 : done; i < count; i++)
        if (words[i] > max)
            return false;
    return true;
}

struct measures {
    uint64_t end;  /* the stream position */
    uint64_t span; /* of each page or grid, in the region */
};

static enum cause measure_grid(const struct layout *layout, uint64_t *bytes, uint64_t *span)
{
    const struct grid *grid = layout_grid(layout);
    if (!layout->unit || grid->dim_count > LAYOUT_DIMS_MAX)
        return CAUSE_INVALID;
    for (size_t i = 0; i < grid->dim_count; i++)
        if (!grid->dims[i].count)
            return CAUSE_INVALID;
    return grid_measure(grid, layout->unit, bytes, span) ? CAUSE_NONE : CAUSE_RANGE;
}

static enum cause measure_record(const struct layout *layout, uint64_t *bytes)
{
    const struct field *fields = layout_fields(layout);
    *bytes = 0;
    for (size_t i = 0; i < layout->count; i++) {
        if (!fields[i].bytes)
            return CAUSE_INVALID;
        if (__builtin_add_overflow(*bytes, fields[i].bytes, bytes))
            return CAUSE_RANGE;
    }
    return layout->count && layout->unit ? CAUSE_NONE : CAUSE_INVALID;
}

static enum cause measure(const struct layout *layout, struct measures *measures)
{
    uint64_t bytes = layout->unit, times = layout->count, total;
    enum cause cause = check_header(layout);
    if (cause)
        return cause;
    measures->span = layout->unit;
    if (layout->kind == LAYOUT_LIST) {
        measures->end = entry_start(layout, layout->count);
        return CAUSE_NONE;
    }
    if (layout->kind == LAYOUT_GRID) {
        cause = measure_grid(layout, &bytes, &measures->span);
    } else if (layout->kind == LAYOUT_FIELDS) {
        cause = measure_record(layout, &bytes);
        times = layout->unit;
    }
    if (!cause && (__builtin_mul_overflow(bytes, times, &total) ||
                   __builtin_add_overflow(layout->start, total, &measures->end)))
        return CAUSE_RANGE;
    return cause;
}

/* Ends that are out of order elsewhere in the list do no harm: a binary search is monotonic in its key
 * whatever it searches, so positions between two others lead to entries between theirs. */
static enum cause check_list(const struct layout *layout, struct entries entries, uint64_t limit)
{
    uint64_t start = entry_start(layout, entries.first);
    for (size_t i = entries.first; i < entries.first + entries.count; i++) {
        uint64_t offset = layout->words[2 * i], end = layout->words[2 * i + 1];
        if (unlikely(end <= start))
            return CAUSE_INVALID;
        if (unlikely(!range_fits(offset, end - start, limit)))
            return CAUSE_RANGE;
        start = end;
    }
    return CAUSE_NONE;
}

static enum cause check_fields(const struct layout *layout, uint64_t limit)
{
    for (size_t i = 0; i < layout->count; i++) {
        struct field field = layout_fields(layout)[i];
        uint64_t last;
        if (__builtin_mul_overflow(layout->unit - 1, field.stride, &last) ||
            __builtin_add_overflow(last, field.offset, &last) || !range_fits(last, field.bytes, limit))
            return CAUSE_RANGE;
    }
    return CAUSE_NONE;
}

static enum cause check_entries(const struct layout *layout, struct entries entries, uint64_t span,
                                uint64_t limit)
{
    if (!entries.count)
        return CAUSE_NONE;
    if (layout->kind == LAYOUT_LIST)
        return check_list(layout, entries, limit);
    if (layout->kind == LAYOUT_FIELDS)
        return check_fields(layout, limit);
    bool fit =
        span <= limit && all_at_most(layout_offsets(layout) + entries.first, entries.count, limit - span);
    return fit ? CAUSE_NONE : CAUSE_RANGE;
}

static enum cause check(struct extent extent, uint64_t size, uint64_t limit, bool every_entry)
{
    const struct layout *layout = extent.layout;
    if (!layout)
        return range_fits(extent.position, size, limit) ? CAUSE_NONE : CAUSE_RANGE;
    struct measures measures;
    enum cause cause = measure(layout, &measures);
    if (cause)
        return cause;
    if (extent.position < layout->start || !range_fits(extent.position, size, measures.end))
        return CAUSE_INVALID;
    struct entries entries = every_entry ? (struct entries){0, layout->count} : entries_touched(extent, size);
    return check_entries(layout, entries, measures.span, limit);
}

enum cause extent_check(struct extent extent, uint64_t size, uint64_t limit)
{
    return check(extent, size, limit, false);
}

static enum cause check_framing(const struct layout *layout, size_t length)
{
    if (length < sizeof(*layout))
        return CAUSE_INVALID;
    enum cause cause = check_header(layout);
    if (cause)
        return cause;
    return length == layout_bytes(layout->kind, layout->count) ? CAUSE_NONE : CAUSE_INVALID;
}

enum cause extent_decode(const void *encoded, size_t length, uint64_t size, uint64_t limit,
                         struct extent *extent)
{
    const uint64_t *position = encoded;
    if (length < sizeof(*position) || (uintptr_t)encoded % sizeof(*position))
        return CAUSE_INVALID;
    struct extent decoded = {NULL, *position};
    enum cause cause = CAUSE_NONE;
    if (length > sizeof(*position)) {
        decoded.layout = (const struct layout *)(position + 1);
        cause = check_framing(decoded.layout, length - sizeof(*position));
    }
    if (!cause)
        cause = check(decoded, size, limit, true);
    if (!cause)
        *extent = decoded;
    return cause;
}
