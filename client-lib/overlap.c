#include "client-lib/overlap.h"

#include <inttypes.h>
#include <stdlib.h>

#include "client-lib/attach.h"
#include "client-lib/client.h"
#include "client-lib/grant.h"

/* An attached token of the client's own stops standing for its addresses when it is revoked. */
static bool is_stale_alias(const gpurdma_region *region)
{
    if (!region->attachment || (region->space != 0 && !region->file))
        return false;
    pthread_mutex_lock(&region->client->mutex);
    bool stale = !grants_region(region->client, &region->attachment->token.grant, region->member);
    pthread_mutex_unlock(&region->client->mutex);
    return stale;
}

static bool regions_meet(const gpurdma_region *a, const gpurdma_region *b)
{
    return a->space == b->space && a->base < b->base + b->size && b->base < a->base + a->size;
}

int check_ranges_apart(const gpurdma_region *dst, uint64_t to, const gpurdma_region *src, uint64_t from,
                       uint64_t size)
{
    if (!regions_meet(dst, src) ||
        !extents_overlap(dst->base, (struct extent){NULL, to}, src->base, (struct extent){NULL, from},
                         size) ||
        is_stale_alias(dst) || is_stale_alias(src))
        return 0;
    return fail(-EINVAL, "%" PRIu64 " bytes from offset %" PRIu64 " to offset %" PRIu64 ": %s", size, from,
                to, cause_text(CAUSE_OVERLAP));
}

/* The destination's sections, then the source's. */
struct listing {
    struct stretch *stretches;
    const gpurdma_region **regions;
    size_t dst_count, count;
};

static enum cause compare(const struct listing *listing)
{
    return stretches_overlap(listing->stretches, listing->dst_count, listing->stretches + listing->dst_count,
                             listing->count - listing->dst_count, OVERLAP_PIECES_MAX);
}

static void list_sections(const struct listing *listing, const struct side *dst, const struct side *src)
{
    side_list_sections(dst, listing->stretches, listing->regions);
    side_list_sections(src, listing->stretches + listing->dst_count, listing->regions + listing->dst_count);
}

/* Most sides have no region in common, which is told without a look at their pieces. */
static enum cause find_overlap(const struct listing *listing, const struct side *dst, const struct side *src)
{
    list_sections(listing, dst, src);
    for (size_t i = 0; i < listing->count; i++) {
        listing->stretches[i].extent = (struct extent){0};
        listing->stretches[i].size = listing->regions[i]->size;
    }
    enum cause cause = compare(listing);
    if (cause != CAUSE_OVERLAP)
        return cause;
    list_sections(listing, dst, src);
    cause = compare(listing);
    for (size_t i = 0; cause && i < listing->count; i++)
        if (is_stale_alias(listing->regions[i]))
            return CAUSE_NONE;
    return cause;
}

int check_sides_apart(const struct side *dst, const struct side *src)
{
    if (!dst->encoded_bytes && !src->encoded_bytes)
        return check_ranges_apart(dst->region, dst->extent.position, src->region, src->extent.position,
                                  dst->size);
    if (dst->greatest_space < src->least_space || src->greatest_space < dst->least_space ||
        (!dst->sections && !src->sections && !regions_meet(dst->region, src->region)))
        return 0;
    struct listing listing = {.dst_count = dst->section_count,
                              .count = dst->section_count + src->section_count};
    listing.stretches = calloc(listing.count, sizeof(*listing.stretches));
    listing.regions = calloc(listing.count, sizeof(gpurdma_region *));
    enum cause cause =
        listing.stretches && listing.regions ? find_overlap(&listing, dst, src) : CAUSE_NO_MEMORY;
    free(listing.stretches);
    free(listing.regions);
    if (cause == CAUSE_TOO_BIG)
        return fail(
            -E2BIG,
            "the sides are interleaved, and one has more than %u pieces to check for overlap; split the "
            "copy into several",
            OVERLAP_PIECES_MAX);
    if (cause == CAUSE_NO_MEMORY)
        return fail_memory();
    return cause ? fail_cause(cause) : 0;
}
