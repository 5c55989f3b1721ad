/* Walking an extent piece by piece. */
#include "proto/layout/entries.h"

static void seek(struct cursor *cursor, uint64_t position)
{
    const struct layout *layout = cursor->layout;
    uint32_t entry = entry_at(layout, position);
    uint64_t inside = position - entry_start(layout, entry);
    cursor->offset = entry_offset(layout, entry) + inside;
    cursor->run = entry_length(layout, entry) - inside;
    cursor->entry = entry + 1;
}

void cursor_start(struct cursor *cursor, struct extent extent, uint64_t size)
{
    *cursor = (struct cursor){.layout = extent.layout, .left = size};
    if (!extent.layout) {
        cursor->offset = extent.position;
        cursor->run = size;
    } else if (size) {
        seek(cursor, extent.position);
    }
}

uint64_t cursor_next(struct cursor *cursor, uint64_t limit, uint64_t *offset)
{
    const struct layout *layout = cursor->layout;
    uint64_t wanted = MIN(limit, cursor->left), start = cursor->offset, run = cursor->run;
    uint32_t entry = cursor->entry;
    if (!wanted)
        return 0;
    if (!run)
        start = entry_offset(layout, entry);
    while (run < wanted && entry_offset(layout, entry) == start + run)
        run += entry_length(layout, entry++);
    uint64_t length = MIN(run, wanted);
    cursor->offset = start + length;
    cursor->run = run - length;
    cursor->left -= length;
    cursor->entry = entry;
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
    } else if (cursor->left) {
        seek(cursor, entry_start(cursor->layout, cursor->entry) + (bytes - cursor->run));
    } else {
        cursor->run = 0;
    }
}
