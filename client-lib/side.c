#include "client-lib/side.h"

#include "client-lib/checks.h"
#include "client-lib/client.h"
#include "client-lib/sized.h"

_Static_assert(GPURDMA_DIMS_MAX == LAYOUT_DIMS_MAX, "the public limit is the format's");
_Static_assert(GPURDMA_FIELDS_MAX == LAYOUT_FIELDS_MAX, "the public limit is the format's");
_Static_assert(GPURDMA_PIECES_MAX == LAYOUT_ENTRIES_MAX, "the public limit is the format's");

int side_use_region(struct side *side, gpurdma_region *region)
{
    if (!region)
        return fail(-EINVAL, "the %s layout has a NULL region; name one, even for no bytes", side->role);
    int status = client_check(region->client);
    if (status < 0)
        return status;
    side->least_space = side->region ? MIN(side->least_space, region->space) : region->space;
    side->greatest_space = MAX(side->greatest_space, region->space);
    if (!side->region)
        side->region = region;
    if (region->client != side->region->client)
        return fail(-EINVAL, "the %s regions belong to different clients; attach them all in one",
                    side->role);
    return check_access(region, side->access, side->role);
}

int side_fail_overflow(const struct side *side)
{
    return fail(-ERANGE, "the %s layout overflows 64 bits; check its counts, strides and sizes", side->role);
}

int side_check_count(const struct side *side, size_t count, size_t limit, const char *what)
{
    if (count <= limit)
        return 0;
    return fail(-E2BIG, "the %s layout can have %zu %s, not %zu; split the copy into several", side->role,
                limit, what, count);
}

static int read_contiguous(struct side *side)
{
    side->size = side->layout.bytes;
    int status = side_use_region(side, side->layout.region);
    return status < 0 ? status : check_range(side->region, side->layout.offset, side->size, side->role);
}

static int read_kind(struct side *side)
{
    switch (side->layout.kind) {
    case GPURDMA_LAYOUT_CONTIGUOUS:
        return read_contiguous(side);
    case GPURDMA_LAYOUT_STRIDED:
        return side_read_strided(side);
    case GPURDMA_LAYOUT_FIELDS:
        return side_read_fields(side);
    case GPURDMA_LAYOUT_PAGES:
        return side_read_pages(side);
    case GPURDMA_LAYOUT_PIECES:
        return side_read_list(side);
    default:
        return fail(-EINVAL, "the %s layout's kind %u is unknown; use one of GPURDMA_LAYOUT_*", side->role,
                    side->layout.kind);
    }
}

int side_read(struct side *side, const struct gpurdma_layout *layout, unsigned access)
{
    bool written = access == ACCESS_WRITE;
    if (!layout)
        return fail_null(written ? "dst" : "src");
    *side = (struct side){.role = written ? "destination" : "source", .access = access, .section_count = 1};
    int status = sized_read(&side->layout, sizeof(side->layout), layout, "gpurdma_layout");
    if (status == 0)
        status = read_kind(side);
    if (status == 0 && side->size == 0) {
        side->layout.kind = GPURDMA_LAYOUT_CONTIGUOUS;
        side->layout.offset = 0;
        side->header.kind = 0;
        side->section_count = 1;
    }
    return status;
}

static size_t sections_bytes(const struct side *side)
{
    return side->section_count > 1 ? sizeof(struct sections) + side->section_count * sizeof(struct section)
                                   : 0;
}

size_t side_room(const struct side *side)
{
    if (!side->header.kind)
        return 0;
    return sections_bytes(side) + sizeof(uint64_t) + layout_bytes(side->header.kind, side->header.count);
}

static int encode_layout(struct side *side, struct sections *sections, struct layout *layout)
{
    *layout = side->header;
    side->extent = (struct extent){.layout = layout};
    if (layout->kind == LAYOUT_LIST)
        side_encode_list(side, sections, layout);
    else if (layout->kind == LAYOUT_FIELDS)
        side_encode_fields(side, layout);
    else
        return side_encode_pages(side, sections, layout);
    return 0;
}

int side_encode(struct side *side, void *out)
{
    side->extent = (struct extent){.position = side->layout.offset};
    if (!side->header.kind)
        return 0;
    struct sections *sections = side->section_count > 1 ? out : NULL;
    uint64_t *position = (uint64_t *)((char *)out + sections_bytes(side));
    int status = encode_layout(side, sections, (struct layout *)(position + 1));
    if (status < 0)
        return status;
    *position = side->extent.position;
    side->sections = sections;
    if (side->extent.layout)
        side->encoded_bytes = (uint32_t)side_room(side);
    else if (sections)
        side->encoded_bytes = (uint32_t)(sections_bytes(side) + sizeof(*position));
    return 0;
}

static void list_regions(const struct side *side, const gpurdma_region **regions)
{
    const struct gpurdma_layout *layout = &side->layout;
    size_t listed = 1;
    regions[0] = side->region;
    if (!side->sections)
        return;
    for (; side->sections->repeat && listed < side->section_count; listed++)
        regions[listed] = layout->regions[listed];
    for (const struct gpurdma_piece *piece = layout->pieces; listed < side->section_count; piece++)
        if (piece->bytes && piece->region != regions[listed - 1])
            regions[listed++] = piece->region;
}

void side_list_sections(const struct side *side, struct stretch *stretches, const gpurdma_region **regions)
{
    const struct sections *sections = side->sections;
    uint64_t start = 0;
    list_regions(side, regions);
    for (size_t i = 0; i < side->section_count; i++) {
        uint64_t end = sections ? sections->entries[i].end : side->size;
        struct extent extent = extent_after(side->extent, sections && sections->repeat ? 0 : start);
        stretches[i] = (struct stretch){regions[i]->space, regions[i]->base, extent, end - start};
        start = end;
    }
}
