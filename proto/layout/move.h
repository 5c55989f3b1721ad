/* Moving single pieces, and rows of them. Private to this folder. */
#pragma once

#include <string.h>

#include "proto/layout/stream.h"

#define ALWAYS_INLINE __attribute__((always_inline)) static inline

#define CACHE_LINE 64
#define STREAMING_MIN 256  /* smaller pieces have too few whole cache lines */
#define PREFETCH_PIECES 8  /* how far ahead */
#define PREFETCH_BYTES 256 /* of a piece; the hardware follows from there */

/* Moves width to 2 * width bytes. Both loads come before the stores, so the sides may overlap. */
ALWAYS_INLINE void move_ends(char *dst, const char *src, size_t size, size_t width)
{
    char head[16], tail[16];
    memcpy(head, src, width);
    memcpy(tail, src + size - width, width);
    memcpy(dst, head, width);
    memcpy(dst + size - width, tail, width);
}

ALWAYS_INLINE void move_piece(char *dst, const char *src, size_t size, bool streaming)
{
    if (size - 8 <= 8)
        move_ends(dst, src, size, 8);
    else if (streaming && size >= STREAMING_MIN)
        stream_copy(dst, src, size);
    else if (size > 32)
        memmove(dst, src, size);
    else if (size > 16)
        move_ends(dst, src, size, 16);
    else if (size >= 4)
        move_ends(dst, src, size, 4);
    else if (size >= 2)
        move_ends(dst, src, size, 2);
    else
        *dst = *src;
}

/* The address need not be valid. */
ALWAYS_INLINE void prefetch_piece(const char *base, uint64_t offset, uint64_t size)
{
    uintptr_t piece = (uintptr_t)base + offset, end = piece + MIN(size, PREFETCH_BYTES);
    for (piece -= piece % CACHE_LINE; piece < end; piece += CACHE_LINE)
        __builtin_prefetch((const void *)piece); // NOLINT(performance-no-int-to-ptr)
}

/* Which way bytes go between a region and their packed form. */
enum direction { GATHER, SCATTER, SCATTER_STREAMING };

ALWAYS_INLINE void exchange_piece(char *piece, char *packed, size_t size, enum direction direction)
{
    if (direction == GATHER)
        move_piece(packed, piece, size, false);
    else
        move_piece(piece, packed, size, direction == SCATTER_STREAMING);
}

/* Pieces of one size that lie stride apart in a region, and pitch apart when packed. */
struct row {
    char *pieces, *packed;
    size_t stride, pitch;
    size_t size, count;
};

void exchange_row(struct row row, enum direction direction);
