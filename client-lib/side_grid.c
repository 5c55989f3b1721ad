/* Strided and paged sides. A strided one is a single page. */
#include <inttypes.h>
#include <string.h>

#include "client-lib/checks.h"
#include "client-lib/error.h"
#include "client-lib/side.h"

#define ALWAYS_INLINE __attribute__((always_inline)) static inline

typedef uint64_t word_quad __attribute__((vector_size(32)));

/* Sets size to the bytes in so many pages of so many regions. */
static int read_grid(struct side *side, size_t pages, size_t regions)
{
    const struct gpurdma_layout *layout = &side->layout;
    int status = side_check_count(side, layout->dim_count, LAYOUT_DIMS_MAX, "dimensions");
    if (status < 0)
        return status;
    bool empty = !layout->bytes || !pages;
    side->grid.dim_count = layout->dim_count;
    for (size_t i = 0; i < layout->dim_count; i++) {
        side->grid.dims[i] = (struct dim){layout->dims[i].count, layout->dims[i].stride};
        empty |= !layout->dims[i].count;
    }
    if (empty)
        return 0;
    uint64_t unit = layout->bytes, page_bytes;
    if (!grid_measure(&side->grid, unit, &page_bytes, &side->span) ||
        __builtin_mul_overflow(page_bytes, (uint64_t)pages * regions, &side->size))
        return side_fail_overflow(side);
    grid_simplify(&side->grid, &unit);
    side->header = (struct layout){
        .kind = side->grid.dim_count ? LAYOUT_GRID : LAYOUT_PAGES, .count = (uint32_t)pages, .unit = unit};
    return 0;
}

int side_read_strided(struct side *side)
{
    static const uint64_t only_page[] = {0};
    int status = side_use_region(side, side->layout.region);
    if (status == 0)
        status = read_grid(side, 1, 1);
    if (status < 0 || !side->size)
        return status;
    side->layout.pages = only_page;
    if (!side->grid.dim_count)
        side->header.kind = 0;
    return check_range(side->region, side->layout.offset, side->span, side->role);
}

static int read_regions(struct side *side)
{
    const struct gpurdma_layout *layout = &side->layout;
    if (!layout->region_count)
        return side_use_region(side, layout->region);
    if (!layout->regions)
        return fail_null("regions");
    int status = side_check_count(side, layout->region_count, SECTIONS_MAX, "regions");
    for (size_t i = 0; i < layout->region_count && status == 0; i++)
        status = side_use_region(side, layout->regions[i]);
    side->section_count = (uint32_t)layout->region_count;
    return status;
}

int side_read_pages(struct side *side)
{
    int status = side_check_count(side, side->layout.count, LAYOUT_ENTRIES_MAX, "pages");
    if (status == 0)
        status = read_regions(side);
    if (status == 0)
        status = read_grid(side, side->layout.count, side->section_count);
    return status == 0 && side->size && !side->layout.pages ? fail_null("pages") : status;
}

/* Turns indexes into offsets, and tells whether none exceeds `last`, which is below 2^63. One that does sets
 * the top bit of itself or of the difference, and that test needs no more than any CPU's vector unit. */
ALWAYS_INLINE bool scale_as(uint64_t *out, const struct side *side, uint64_t last, bool by_shift)
{
    const uint64_t *pages = side->layout.pages;
    uint64_t stride = side->layout.page_stride, offset = side->layout.offset, rest = 0;
    int shift = by_shift ? __builtin_ctzll(stride) : 0;
    word_quad seen = {0};
    size_t i = 0, count = side->header.count;
#pragma GCC unroll 2
    for (; i + 4 <= count; i += 4) {
        word_quad quad;
        memcpy(&quad, pages + i, sizeof(quad));
        seen |= quad | (last - quad);
        quad = (by_shift ? quad << shift : quad * stride) + offset;
        memcpy(out + i, &quad, sizeof(quad));
    }
    for (; i < count; i++) {
        rest |= pages[i] | (last - pages[i]);
        out[i] = pages[i] * stride + offset;
    }
    return (seen[0] | seen[1] | seen[2] | seen[3] | rest) >> 63 == 0;
}

ALWAYS_INLINE bool scale(uint64_t *out, const struct side *side, uint64_t last)
{
    uint64_t stride = side->layout.page_stride;
    return stride && !(stride & (stride - 1)) ? scale_as(out, side, last, true)
                                              : scale_as(out, side, last, false);
}

#ifdef __x86_64__
__attribute__((target("avx2"))) static bool scale_avx2(uint64_t *out, const struct side *side, uint64_t last)
{
    return scale(out, side, last);
}
#endif

static bool scale_pages(uint64_t *out, const struct side *side, uint64_t last)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2"))
        return scale_avx2(out, side, last);
#endif
    return scale(out, side, last);
}

static int fail_page(const struct side *side, const gpurdma_region *region, uint64_t last)
{
    const struct gpurdma_layout *layout = &side->layout;
    size_t i = 0;
    while (i + 1 < side->header.count && layout->pages[i] <= last &&
           range_fits(layout->offset, side->span, region->size))
        i++;
    uint64_t offset;
    if (__builtin_mul_overflow(layout->pages[i], layout->page_stride, &offset) ||
        __builtin_add_overflow(offset, layout->offset, &offset) ||
        check_range(region, offset, side->span, side->role) == 0)
        return fail(-ERANGE, "page %zu: the %s index %" PRIu64 " overflows; check it and the page stride", i,
                    side->role, layout->pages[i]);
    return fail(-ERANGE, "page %zu: %s", i, gpurdma_last_error());
}

static int encode_offsets(const struct side *side, const gpurdma_region *smallest, uint64_t *offsets)
{
    uint64_t stride = side->layout.page_stride;
    if (!range_fits(side->layout.offset, side->span, smallest->size))
        return fail_page(side, smallest, 0);
    uint64_t room = smallest->size - side->span - side->layout.offset;
    uint64_t last = stride ? MIN(room / stride, INT64_MAX) : INT64_MAX;
    return scale_pages(offsets, side, last) ? 0 : fail_page(side, smallest, last);
}

/* Returns the smallest region. */
static const gpurdma_region *encode_sections(const struct side *side, struct sections *sections)
{
    const gpurdma_region *smallest = side->region;
    uint64_t each = side->size / side->section_count;
    *sections = (struct sections){.count = side->section_count, .repeat = true};
    for (size_t i = 0; i < side->section_count; i++) {
        const gpurdma_region *region = side->layout.regions[i];
        sections->entries[i] = (struct section){.end = (i + 1) * each, .handle = region->handle};
        if (region->size < smallest->size)
            smallest = region;
    }
    return smallest;
}

static bool are_consecutive(const struct layout *pages)
{
    for (size_t i = 1; i < pages->count; i++)
        if (pages->words[i] != pages->words[i - 1] + pages->unit)
            return false;
    return true;
}

int side_encode_pages(struct side *side, struct sections *sections, struct layout *layout)
{
    uint64_t *offsets = (uint64_t *)((char *)layout + layout_bytes(layout->kind, 0));
    int status = encode_offsets(side, sections ? encode_sections(side, sections) : side->region, offsets);
    if (status < 0)
        return status;
    if (layout->kind == LAYOUT_GRID)
        memcpy(layout->words, &side->grid, sizeof(side->grid));
    else if (are_consecutive(layout))
        side->extent = (struct extent){.position = offsets[0]};
    return 0;
}
