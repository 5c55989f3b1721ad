/* A layout says where in a region each byte of a copy's stream lies. The struct is also the format on rings
 * and on the wire. */
#pragma once

#include "proto/basics.h"
#include "proto/cause.h"

#define LAYOUT_ENTRIES_MAX (4U << 20)
#define EXTENT_BYTES_MAX (16 * 1024 + 256) /* an encoded extent of one chunk, see extent_fit */

enum layout_kind {
    LAYOUT_PAGES = 1, /* words: count offsets of pages of unit bytes */
    LAYOUT_LIST = 2,  /* words: count pairs of an offset and the stream position at which that piece ends */
    /* words: a struct grid, then count offsets. At each offset in turn, the dimensions are walked, outermost
     * first, with a run of unit bytes at each point. */
    LAYOUT_GRID = 3,
    /* unit records, one after the other; words: count times a struct field, which each record has in turn. */
    LAYOUT_FIELDS = 4,
};

#define LAYOUT_DIMS_MAX 5
#define LAYOUT_FIELDS_MAX 64U

struct grid {
    uint64_t dim_count;
    struct dim {
        uint64_t count, stride;
    } dims[LAYOUT_DIMS_MAX];
};

struct field {
    uint64_t offset, stride, bytes; /* record r's lies at offset + r * stride */
};

struct layout {
    uint32_t kind;
    uint32_t count;
    uint64_t start; /* the stream position of the first entry; not 0 in a slice of a longer layout */
    uint64_t unit;
    uint64_t words[];
};

/* The bytes from a stream position on. Without a layout they are contiguous, and position is their offset. */
struct extent {
    const struct layout *layout;
    uint64_t position;
};

static inline struct extent extent_after(struct extent extent, uint64_t bytes)
{
    return (struct extent){extent.layout, extent.position + bytes};
}

static inline size_t layout_bytes(enum layout_kind kind, size_t count)
{
    size_t words = kind == LAYOUT_FIELDS ? 3 : kind == LAYOUT_LIST ? 2 : 1;
    return sizeof(struct layout) + (kind == LAYOUT_GRID ? sizeof(struct grid) : 0) +
           count * words * sizeof(uint64_t);
}

static inline const struct grid *layout_grid(const struct layout *layout)
{
    return (const struct grid *)layout->words;
}

static inline const struct field *layout_fields(const struct layout *layout)
{
    return (const struct field *)layout->words;
}

/* The bytes in a grid with runs of unit bytes, and the distance from its first byte to past its last. Returns
 * false if either overflows. No count may be 0. */
bool grid_measure(const struct grid *grid, uint64_t unit, uint64_t *bytes, uint64_t *span);
/* Gives a measured grid the fewest dimensions that walk the same bytes in the same order. */
void grid_simplify(struct grid *grid, uint64_t *unit);

/* An encoded extent is its 64-bit position, then its layout if it has one; 8-byte aligned, and a multiple of
 * 8 long. extent_fit tells how many of size bytes an encoding of EXTENT_BYTES_MAX can describe. */
uint64_t extent_fit(struct extent extent, uint64_t size);
size_t extent_encode(void *out, struct extent extent, uint64_t size);
/* Checks every entry of an untrusted encoding, in private memory, of size bytes in a region of limit bytes.
 * The extent points into it. */
enum cause extent_decode(const void *encoded, size_t length, uint64_t size, uint64_t limit,
                         struct extent *extent);
/* Looks only at the entries that these bytes touch. */
enum cause extent_check(struct extent extent, uint64_t size, uint64_t limit);
/* The typical length of a checked extent's pieces, once adjacent ones are merged; from a sample, and quick.
 */
uint64_t extent_piece_bytes(struct extent extent, uint64_t size);

/* Checked bytes of a region that starts at base. Regions in different spaces share nothing. */
struct stretch {
    uint64_t space, base;
    struct extent extent;
    uint64_t size;
};

#define OVERLAP_PIECES_MAX LAYOUT_ENTRIES_MAX

/* Whether two sides share a byte: CAUSE_OVERLAP, CAUSE_NONE or CAUSE_NO_MEMORY. Sides that only a comparison
 * of their pieces can tell apart give CAUSE_TOO_BIG if one has more than most_pieces, which for
 * extents_overlap is few enough for the engine. */
enum cause stretches_overlap(const struct stretch *a, size_t a_count, const struct stretch *b, size_t b_count,
                             uint64_t most_pieces);
enum cause extents_overlap(uint64_t base_a, struct extent a, uint64_t base_b, struct extent b, uint64_t size);

/* Walks a checked extent piece by piece, merging adjacent ones. It is a value: copy it to look ahead. */
struct cursor {
    const struct layout *layout;
    uint64_t offset; /* of the next byte, in the region */
    uint64_t run;    /* contiguous bytes from there, as far as they are known */
    uint64_t left;   /* of the whole walk */
    uint64_t end;    /* the stream position at which the walk ends */
    union {          /* what follows the run */
        struct {
            uint32_t entry;
            uint64_t record;
        };
        struct {
            uint64_t offset, count, stride, unit;
        } row; /* the rest of a grid's innermost dimension */
    };
};

_Static_assert(sizeof(struct cursor) <= 72, "cursors are copied often, and embedded in ops");

/* The bytes that are left. */
static inline struct extent cursor_extent(const struct cursor *cursor)
{
    return (struct extent){cursor->layout, cursor->end - cursor->left};
}

void cursor_start(struct cursor *cursor, struct extent extent, uint64_t size);
/* Returns the length of the next piece, at most limit, or 0 at the end. */
uint64_t cursor_next(struct cursor *cursor, uint64_t limit, uint64_t *offset);
void cursor_skip(struct cursor *cursor, uint64_t bytes);

/* Copies size bytes on the CPU and advances the cursors. With streaming, stores bypass the cache, which pays
 * when the whole copy is far larger than it. */
void cursor_copy(void *dst_base, struct cursor *dst, const void *src_base, struct cursor *src, uint64_t size,
                 bool streaming);
void cursor_gather(void *packed, const void *src_base, struct cursor *src, uint64_t size);
void cursor_scatter(void *dst_base, struct cursor *dst, const void *packed, uint64_t size, bool streaming);
