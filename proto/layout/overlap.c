/* Whether two extents share a byte. */
#include <stdlib.h>

#include "proto/layout/layout.h"

struct span {
    uint64_t start, end;
};

/* An extent as spans of addresses. */
struct side {
    struct cursor cursor;
    uint64_t base;
    struct span bounds;
    size_t count;
};

static bool next_span(struct cursor *cursor, uint64_t base, struct span *span)
{
    uint64_t offset = 0, length = cursor_next(cursor, UINT64_MAX, &offset);
    *span = (struct span){base + offset, base + offset + length};
    return length;
}

static struct side survey(uint64_t base, struct extent extent, uint64_t size)
{
    struct side side = {.base = base, .bounds = {UINT64_MAX, 0}};
    cursor_start(&side.cursor, extent, size);
    struct cursor cursor = side.cursor;
    for (struct span span; next_span(&cursor, base, &span); side.count++) {
        side.bounds.start = MIN(side.bounds.start, span.start);
        side.bounds.end = MAX(side.bounds.end, span.end);
    }
    return side;
}

static int compare_starts(const void *left, const void *right)
{
    const struct span *a = left, *b = right;
    return (a->start > b->start) - (a->start < b->start);
}

/* Spans of one side may overlap each other, so each end becomes the highest end so far. */
static void sort_spans(struct span *spans, size_t count)
{
    qsort(spans, count, sizeof(*spans), compare_starts);
    for (size_t i = 1; i < count; i++)
        spans[i].end = MAX(spans[i].end, spans[i - 1].end);
}

static bool meets_any(const struct span *sorted, size_t count, struct span span)
{
    size_t low = 0, high = count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (sorted[middle].start < span.end)
            low = middle + 1;
        else
            high = middle;
    }
    return low && sorted[low - 1].end > span.start;
}

static enum cause search(struct side few, struct side many)
{
    struct span *spans = calloc(few.count, sizeof(*spans));
    if (!spans)
        return CAUSE_NO_MEMORY;
    for (size_t i = 0; i < few.count; i++)
        next_span(&few.cursor, few.base, &spans[i]);
    sort_spans(spans, few.count);
    bool found = false;
    for (struct span span; !found && next_span(&many.cursor, many.base, &span);)
        found = meets_any(spans, few.count, span);
    free(spans);
    return found ? CAUSE_OVERLAP : CAUSE_NONE;
}

enum cause extents_overlap(uint64_t base_a, struct extent a, uint64_t base_b, struct extent b, uint64_t size)
{
    struct side one = survey(base_a, a, size), other = survey(base_b, b, size);
    if (!one.count || !other.count || one.bounds.end <= other.bounds.start ||
        other.bounds.end <= one.bounds.start)
        return CAUSE_NONE;
    if (one.count == 1 && other.count == 1)
        return CAUSE_OVERLAP;
    return one.count <= other.count ? search(one, other) : search(other, one);
}
