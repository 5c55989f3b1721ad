#include "proto/layout/move.h"

ALWAYS_INLINE void move_elements(char *dst, size_t dst_step, const char *src, size_t src_step, size_t size,
                                 size_t count)
{
#pragma GCC unroll 4
    for (size_t i = 0; i < count; i++)
        memmove(dst + i * dst_step, src + i * src_step, size);
}

static void move_pieces(char *dst, size_t dst_step, const char *src, size_t src_step, size_t size,
                        size_t count, bool streaming)
{
    switch (size) {
    case 1:
        return move_elements(dst, dst_step, src, src_step, 1, count);
    case 2:
        return move_elements(dst, dst_step, src, src_step, 2, count);
    case 4:
        return move_elements(dst, dst_step, src, src_step, 4, count);
    case 8:
        return move_elements(dst, dst_step, src, src_step, 8, count);
    case 16:
        return move_elements(dst, dst_step, src, src_step, 16, count);
    default:
        for (size_t i = 0; i < count; i++)
            move_piece(dst + i * dst_step, src + i * src_step, size, streaming);
    }
}

void exchange_row(struct row row, enum direction direction)
{
    if (direction == GATHER)
        move_pieces(row.packed, row.pitch, row.pieces, row.stride, row.size, row.count, false);
    else
        move_pieces(row.pieces, row.stride, row.packed, row.pitch, row.size, row.count,
                    direction == SCATTER_STREAMING);
}
