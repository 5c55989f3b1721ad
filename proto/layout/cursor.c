/* Walking an extent piece by piece. */
#include "proto/layout/grid.h"

#define SAMPLED_PIECES 32
#define SAMPLED_ENTRIES 1024 /* bounds the merging that a sample does */

static void seek_entry(struct cursor *cursor, uint64_t position)
{
    const struct layout *layout = cursor->layout;
    uint32_t entry = entry_at(layout, position);
    uint64_t inside = position - entry_start(layout, entry);
    cursor->offset = entry_offset(layout, entry) + inside;
    cursor->run = entry_length(layout, entry) - inside;
    cursor->entry = entry + 1;
}

/* The row begins with the point that holds the position. Returns how far into the point that is. */
static uint64_t load_row(struct cursor *cursor, uint64_t position)
{
    struct grid_walk walk;
    uint64_t inside = grid_walk_start(&walk, (struct extent){cursor->layout, position});
    size_t innermost = grid_walk_innermost(&walk);
    cursor->row.offset = walk.offset;
    cursor->row.count = grid_walk_steps_left(&walk, innermost);
    cursor->row.stride = walk.grid.dims[innermost].stride;
    cursor->row.unit = walk.unit;
    return inside;
}

static inline uint64_t take_point(struct cursor *cursor)
{
    cursor->row.offset += cursor->row.stride;
    cursor->row.count--;
    return cursor->row.unit;
}

static void seek_point(struct cursor *cursor, uint64_t position)
{
    uint64_t inside = load_row(cursor, position);
    cursor->offset = cursor->row.offset + inside;
    cursor->run = take_point(cursor) - inside;
}

static inline uint64_t next_field_offset(const struct cursor *cursor)
{
    const struct field *field = &layout_fields(cursor->layout)[cursor->entry];
    return field->offset + cursor->record * field->stride;
}

static inline uint64_t take_field(struct cursor *cursor)
{
    uint64_t bytes = layout_fields(cursor->layout)[cursor->entry].bytes;
    if (++cursor->entry == cursor->layout->count) {
        cursor->entry = 0;
        cursor->record++;
    }
    return bytes;
}

static bool fields_are_contiguous(const struct layout *layout, uint64_t record)
{
    const struct field *fields = layout_fields(layout);
    for (size_t i = 0; i < layout->count; i++)
        if (fields[i].stride != record ||
            (i && fields[i].offset != fields[i - 1].offset + fields[i - 1].bytes))
            return false;
    return true;
}

static void seek_field(struct cursor *cursor, uint64_t position)
{
    const struct layout *layout = cursor->layout;
    const struct field *fields = layout_fields(layout);
    uint64_t record = record_bytes(layout), inside = position - layout->start;
    if (fields_are_contiguous(layout, record)) { /* else one piece would take a step for every field */
        cursor->offset = fields[0].offset + inside;
        cursor->run = cursor->left;
        return;
    }
    cursor->record = inside / record;
    inside %= record;
    for (cursor->entry = 0; inside >= fields[cursor->entry].bytes; cursor->entry++)
        inside -= fields[cursor->entry].bytes;
    cursor->offset = next_field_offset(cursor) + inside;
    cursor->run = take_field(cursor) - inside;
}

/* Goes to the first of the bytes that are left. */
static void seek(struct cursor *cursor)
{
    uint64_t position = cursor_extent(cursor).position;
    if (!cursor->left)
        cursor->run = 0;
    else if (cursor->layout->kind == LAYOUT_GRID)
        seek_point(cursor, position);
    else if (cursor->layout->kind == LAYOUT_FIELDS)
        seek_field(cursor, position);
    else
        seek_entry(cursor, position);
}

void cursor_start(struct cursor *cursor, struct extent extent, uint64_t size)
{
    *cursor = (struct cursor){.layout = extent.layout, .left = size, .end = extent.position + size};
    if (extent.layout) {
        seek(cursor);
    } else {
        cursor->offset = extent.position;
        cursor->run = size;
    }
}

/* Where the piece after the run begins; there must be one. */
static inline uint64_t peek(struct cursor *cursor)
{
    if (cursor->layout->kind == LAYOUT_FIELDS)
        return next_field_offset(cursor);
    if (cursor->layout->kind != LAYOUT_GRID)
        return entry_offset(cursor->layout, cursor->entry);
    if (!cursor->row.count)
        load_row(cursor, cursor_extent(cursor).position + cursor->run);
    return cursor->row.offset;
}

/* Steps over the piece that peek found, and returns its length. */
static inline uint64_t take(struct cursor *cursor)
{
    if (cursor->layout->kind == LAYOUT_FIELDS)
        return take_field(cursor);
    if (cursor->layout->kind == LAYOUT_GRID)
        return take_point(cursor);
    return entry_length(cursor->layout, cursor->entry++);
}

uint64_t cursor_next(struct cursor *cursor, uint64_t limit, uint64_t *offset)
{
    uint64_t wanted = MIN(limit, cursor->left);
    if (!wanted)
        return 0;
    if (!cursor->run) {
        cursor->offset = peek(cursor);
        cursor->run = take(cursor);
    }
    while (cursor->run < wanted && peek(cursor) == cursor->offset + cursor->run)
        cursor->run += take(cursor);
    uint64_t start = cursor->offset, length = MIN(cursor->run, wanted);
    cursor->offset += length;
    cursor->run -= length;
    cursor->left -= length;
    *offset = start;
    return length;
}

void cursor_skip(struct cursor *cursor, uint64_t bytes)
{
    bytes = MIN(bytes, cursor->left);
    cursor->left -= bytes;
    if (bytes <= cursor->run) {
        cursor->offset += bytes;
        cursor->run -= bytes;
    } else {
        seek(cursor);
    }
}

uint64_t extent_piece_bytes(struct extent extent, uint64_t size)
{
    if (!extent.layout || !size)
        return size;
    struct entries touched = entries_touched(extent, size);
    if (touched.count > SAMPLED_ENTRIES)
        size = entry_start(extent.layout, touched.first + SAMPLED_ENTRIES) - extent.position;
    struct cursor cursor;
    cursor_start(&cursor, extent, size);
    uint64_t pieces = 0, offset;
    do
        cursor_next(&cursor, UINT64_MAX, &offset);
    while (++pieces < SAMPLED_PIECES && cursor.left);
    return (size - cursor.left) / pieces;
}
