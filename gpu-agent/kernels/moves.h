/* What the agent tells the layout kernels. A move copies size bytes between two walks; a walk turns a
 * position in the move into an address, by 32-bit arithmetic and no division. */
#pragma once

#include <stdint.h>

/* X(name). The tiled ones are in the order of their element sizes. */
#define LAYOUT_KERNELS(X)                                                                                    \
    X(copy_pieces) X(copy_tiles_1) X(copy_tiles_2) X(copy_tiles_4) X(copy_tiles_8) X(copy_tiles_16)

#define BLOCK_THREADS 256U
#define VECTOR_BYTES 16U
#define MOVE_BYTES_MAX (1U << 30) /* also bounds a walk's skip, so that their sum stays below 2^31 */
#define LAUNCH_MOVES_MAX 4U
#define WALK_LEVELS_MAX 6U
#define TILE_COLUMNS_MAX 64U
#define TILE_ELEMENTS(element_bytes) ((element_bytes) <= 4 ? 4096U : 16384U / (element_bytes))

/* For x below 2^31, x / value is x * multiplier >> (31 + shift). */
struct divisor {
    uint32_t value, multiplier, shift;
};

enum walk_kind {
    WALK_STRIDED, /* the levels, then steps of stride */
    WALK_PAGED,   /* the levels, then an offset from the table */
    WALK_LIST,    /* the table has a struct walk_piece for each piece */
    WALK_FIELDS,  /* the same for each field, then their strides; the first level is the record */
};

struct walk_piece {
    uint64_t end;  /* its position, in the move or in the record */
    uint64_t bias; /* from a position to an offset */
};

struct walk {
    uint64_t base, table, stride;
    uint32_t kind;
    uint32_t skip; /* is added to each position first */
    uint32_t level_count, piece_count;
    struct level {
        uint64_t stride;
        struct divisor count;
    } levels[WALK_LEVELS_MAX]; /* the innermost first, which is a run of bytes; none if all is one run */

    /* For tiles. Between two multiples of the period, the addresses of a column are evenly spaced. */
    struct divisor period;
    uint32_t downwards; /* neighbours in memory are in one column, rather than in one row */
};

struct move {
    struct walk dst, src;
    uint32_t size, blocks;

    /* copy_pieces: a team of threads takes a segment of the move in each round. The first lacks phase bytes.
     */
    struct {
        uint32_t team_shift, segment_shift, phase, rounds;
    } teams;

    /* copy_tiles: the move is a matrix with rows of pitch bytes, and a block takes one tile of it. */
    struct {
        struct divisor pitch, per_row;
        uint32_t column_shift, row_shift;
    } tiles;
};

/* The parameter of every kernel. The grid's y picks the move. */
struct moves {
    struct move all[LAUNCH_MOVES_MAX];
};
