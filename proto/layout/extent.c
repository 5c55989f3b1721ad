/* Encoding extents. */
#include <string.h>

#include "proto/layout/entries.h"

static uint32_t entries_that_fit(enum layout_kind kind)
{
    size_t header = layout_bytes(kind, 0);
    return (EXTENT_BYTES_MAX - sizeof(uint64_t) - header) / (layout_bytes(kind, 1) - header);
}

uint64_t extent_fit(struct extent extent, uint64_t size)
{
    const struct layout *layout = extent.layout;
    if (!layout)
        return size;
    struct entries touched = entries_touched(extent, size);
    uint32_t fit = entries_that_fit(layout->kind);
    return touched.count <= fit ? size : entry_start(layout, touched.first + fit) - extent.position;
}

size_t extent_encode(void *out, struct extent extent, uint64_t size)
{
    const struct layout *layout = extent.layout;
    uint64_t *position = out;
    if (!layout || !size) {
        *position = layout ? 0 : extent.position; /* a stream position is no offset */
        return sizeof(*position);
    }
    struct entries touched = entries_touched(extent, size);
    size_t header = layout_bytes(layout->kind, 0), length = layout_bytes(layout->kind, touched.count);
    struct layout *slice = (struct layout *)(position + 1);
    *position = extent.position;
    memcpy(slice, layout, header);
    slice->count = touched.count;
    if (touched.first)
        slice->start = entry_start(layout, touched.first);
    memcpy((char *)slice + header, (const char *)layout + layout_bytes(layout->kind, touched.first),
           length - header);
    return sizeof(*position) + length;
}
