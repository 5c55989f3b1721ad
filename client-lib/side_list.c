/* Sides that are plain lists of pieces. */
#include "client-lib/checks.h"
#include "client-lib/error.h"
#include "client-lib/side.h"

static bool continues(const struct gpurdma_piece *previous, const struct gpurdma_piece *piece)
{
    return previous && piece->region == previous->region &&
           piece->offset == previous->offset + previous->bytes;
}

static int read_piece(struct side *side, const struct gpurdma_piece *previous,
                      const struct gpurdma_piece *piece)
{
    if (!previous || piece->region != previous->region) {
        int status = side_use_region(side, piece->region);
        if (status < 0)
            return status;
        side->section_count += previous != NULL;
    }
    if (!range_fits(piece->offset, piece->bytes, piece->region->size))
        return check_range(piece->region, piece->offset, piece->bytes, side->role);
    if (__builtin_add_overflow(side->size, piece->bytes, &side->size))
        return side_fail_overflow(side);
    if (!previous)
        side->layout.offset = piece->offset;
    side->header.count += !continues(previous, piece);
    return 0;
}

int side_read_list(struct side *side)
{
    const struct gpurdma_layout *layout = &side->layout;
    const struct gpurdma_piece *previous = NULL;
    int status = side_check_count(side, layout->count, LAYOUT_ENTRIES_MAX, "pieces");
    if (status < 0)
        return status;
    if (layout->count && !layout->pieces)
        return fail_null("pieces");
    for (size_t i = 0; i < layout->count; i++) {
        const struct gpurdma_piece *piece = &layout->pieces[i];
        if (!piece->bytes)
            continue;
        status = read_piece(side, previous, piece);
        if (status < 0)
            return fail(status, "piece %zu: %s", i, gpurdma_last_error());
        previous = piece;
    }
    if (!previous)
        return side_use_region(side,
                               layout->count && !layout->region ? layout->pieces[0].region : layout->region);
    side->header.kind = side->header.count > 1 ? LAYOUT_LIST : 0;
    return 0;
}

void side_encode_list(const struct side *side, struct sections *sections, struct layout *layout)
{
    const struct gpurdma_piece *previous = NULL;
    uint64_t *word = layout->words, end = 0;
    if (sections)
        *sections = (struct sections){0};
    for (size_t i = 0; i < side->layout.count; i++) {
        const struct gpurdma_piece *piece = &side->layout.pieces[i];
        if (!piece->bytes)
            continue;
        end += piece->bytes;
        if (!continues(previous, piece)) {
            word[0] = piece->offset;
            word += 2;
        }
        word[-1] = end;
        if (sections) {
            sections->count += !previous || piece->region != previous->region;
            sections->entries[sections->count - 1] =
                (struct section){.end = end, .handle = piece->region->handle};
        }
        previous = piece;
    }
}
