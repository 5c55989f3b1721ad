#include "daemon/memory/bounds.h"

enum cause bounds_check(struct bounds bounds, struct extent extent, uint64_t size)
{
    if (likely(!bounds.bytes))
        return CAUSE_NONE;
    if (extent.layout && extent.layout->kind != LAYOUT_LIST)
        return CAUSE_RANGE;
    struct cursor cursor;
    cursor_start(&cursor, extent, size);
    for (uint64_t offset, bytes; (bytes = cursor_next(&cursor, UINT64_MAX, &offset));)
        if (!range_fits(offset - bounds.offset, bytes, bounds.bytes))
            return CAUSE_RANGE;
    return CAUSE_NONE;
}
