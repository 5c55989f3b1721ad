/* One side of a copy, from the caller's layout to the form that the daemon reads (proto/ring.h). */
#pragma once

#include "client-lib/region.h"
#include "proto/layout/layout.h"
#include "proto/ring.h"

struct side {
    struct gpurdma_layout layout;
    const char *role;
    unsigned access;

    /* From side_read. */
    uint64_t size;
    gpurdma_region *region;               /* of the first byte */
    uint64_t least_space, greatest_space; /* of its regions */
    uint32_t section_count;               /* 1 unless it spans regions */
    struct layout header; /* of the encoding; its kind is 0 for contiguous bytes at layout.offset */
    struct grid grid;
    uint64_t span; /* of the grid */

    /* From side_encode. */
    struct extent extent;
    const struct sections *sections; /* or NULL */
    uint32_t encoded_bytes;          /* 0 for contiguous bytes in one region */
};

/* These set the last error on failure. The caller's arrays must stay as they are while the side is in use. */
int side_read(struct side *side, const struct gpurdma_layout *layout, unsigned access);
/* Takes side_room bytes, which may be none. */
int side_encode(struct side *side, void *out);
size_t side_room(const struct side *side);

/* Fills in a stretch for each section of an encoded side, and the region that it lies in. */
void side_list_sections(const struct side *side, struct stretch *stretches, const gpurdma_region **regions);

/* For the kinds of layouts. side_read_* also set size, and may make the side a simpler kind. */
int side_use_region(struct side *side, gpurdma_region *region);
int side_fail_overflow(const struct side *side);
int side_check_count(const struct side *side, size_t count, size_t limit, const char *what);
int side_read_strided(struct side *side);
int side_read_pages(struct side *side);
int side_encode_pages(struct side *side, struct sections *sections, struct layout *layout);
int side_read_fields(struct side *side);
void side_encode_fields(const struct side *side, struct layout *layout);
int side_read_list(struct side *side);
void side_encode_list(const struct side *side, struct sections *sections, struct layout *layout);
