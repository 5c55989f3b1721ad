/* Encoding extents, and checking untrusted ones. */
#include <string.h>

#include "proto/layout/entries.h"

typedef uint64_t word_pair __attribute__((vector_size(16), aligned(8), may_alias));

static uint32_t entries_that_fit(enum layout_kind kind)
{
    size_t header = layout_bytes(kind, 0);
    return (EXTENT_BYTES_MAX - sizeof(uint64_t) - header) / (layout_bytes(kind, 1) - header);
}

uint64_t extent_fit(struct extent extent, uint64_t size)
{
    const struct layout *layout = extent.layout;
    if (!layout || !size)
        return size;
    uint32_t end = MIN(layout->count, entry_at(layout, extent.position) + entries_that_fit(layout->kind));
    return MIN(size, entry_start(layout, end) - extent.position);
}

size_t extent_encode(void *out, struct extent extent, uint64_t size)
{
    const struct layout *layout = extent.layout;
    uint64_t *position = out;
    if (!layout || !size) {
        *position = layout ? 0 : extent.position; /* a stream position is no offset */
        return sizeof(*position);
    }
    uint32_t first = entry_at(layout, extent.position);
    uint32_t count = entry_at(layout, extent.position + size - 1) + 1 - first;
    size_t length = layout_bytes(layout->kind, count);
    struct layout *slice = (struct layout *)(position + 1);
    *position = extent.position;
    *slice = (struct layout){layout->kind, count, entry_start(layout, first), layout->unit};
    memcpy(slice->words, (const char *)layout + layout_bytes(layout->kind, first), length - sizeof(*slice));
    return sizeof(*position) + length;
}

static enum cause check_header(const struct layout *layout)
{
    if (layout->kind != LAYOUT_PAGES && layout->kind != LAYOUT_LIST)
        return CAUSE_INVALID;
    return layout->count > LAYOUT_ENTRIES_MAX ? CAUSE_TOO_BIG : CAUSE_NONE;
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

static enum cause check_pages(const struct layout *layout, uint64_t limit)
{
    uint64_t total;
    if (__builtin_mul_overflow(layout->unit, layout->count, &total) || total > UINT64_MAX - layout->start)
        return CAUSE_RANGE;
    if (layout->count && layout->unit > limit)
        return CAUSE_RANGE;
    return all_at_most(layout->words, layout->count, limit - layout->unit) ? CAUSE_NONE : CAUSE_RANGE;
}

static enum cause check_list(const struct layout *layout, uint64_t limit)
{
    uint64_t start = layout->start;
    for (size_t i = 0; i < layout->count; i++) {
        uint64_t offset = layout->words[2 * i], end = layout->words[2 * i + 1];
        if (unlikely(end <= start))
            return CAUSE_INVALID;
        if (unlikely(!range_fits(offset, end - start, limit)))
            return CAUSE_RANGE;
        start = end;
    }
    return CAUSE_NONE;
}

enum cause extent_check(struct extent extent, uint64_t size, uint64_t limit)
{
    const struct layout *layout = extent.layout;
    if (!layout)
        return range_fits(extent.position, size, limit) ? CAUSE_NONE : CAUSE_RANGE;
    enum cause cause = check_header(layout);
    if (!cause)
        cause = layout->kind == LAYOUT_PAGES ? check_pages(layout, limit) : check_list(layout, limit);
    if (cause)
        return cause;
    if (extent.position < layout->start ||
        !range_fits(extent.position, size, entry_start(layout, layout->count)))
        return CAUSE_INVALID;
    return CAUSE_NONE;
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
        cause = extent_check(decoded, size, limit);
    if (!cause)
        *extent = decoded;
    return cause;
}
