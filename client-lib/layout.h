/* What a caller's layout amounts to. */
#pragma once

#include <gpurdma.h>

struct layout_summary {
    uint64_t size;
    gpurdma_region *region; /* of the first byte */
    uint64_t region_bytes;  /* how many bytes follow in that region before the next one begins */
    uint64_t piece_bytes;   /* as extent_piece_bytes tells of those */
};

/* Checks the two sides of a copy as gpurdma_copy_layout does, and sets the last error on failure. */
int layouts_summarize(const struct gpurdma_layout *dst, const struct gpurdma_layout *src,
                      struct layout_summary *dst_summary, struct layout_summary *src_summary);
