/* Draws layouts. None takes more than four times its size in a store. */
#include "tests/support/cleanup.h"
#include "tests/support/layouts.h"
#include "tests/support/pattern.h"

#define PIECES_MOST 2048 /* keeps the paths that take pieces one by one quick */

static uint64_t below(uint64_t *random, uint64_t bound)
{
    return random_next(random) % bound;
}

static bool one_in(uint64_t *random, uint64_t chances)
{
    return below(random, chances) == 0;
}

static const uint64_t factors[] = {2, 2, 2, 2, 2, 3, 3, 5, 7, 13};

uint64_t random_layout_size(uint64_t *random, size_t store_size)
{
    uint64_t size = 1, most = store_size / 4 >> (one_in(random, 3) ? below(random, 12) : 0);
    for (int i = 0; i < 30; i++) {
        uint64_t factor = factors[below(random, ARRAY_SIZE(factors))];
        if (size * factor <= most)
            size *= factor;
    }
    return size;
}

/* Takes a random divisor, of at most `most`, out of the number. */
static uint64_t take_divisor(uint64_t *random, uint64_t *number, uint64_t most)
{
    uint64_t divisor = 1;
    for (uint64_t tries = below(random, 16); tries > 0; tries--) {
        uint64_t factor = factors[below(random, ARRAY_SIZE(factors))];
        if (*number % factor == 0 && divisor * factor <= most) {
            *number /= factor;
            divisor *= factor;
        }
    }
    return divisor;
}

static uint64_t *random_order(uint64_t *random, size_t count, size_t slots)
{
    uint64_t *order = scoped_alloc((count + 1) * sizeof(*order));
    for (size_t i = 0; i < count; i++)
        order[i] = i;
    if (count && !one_in(random, 4))
        random_offsets(order, count, slots, 1, random_next(random));
    return order;
}

/* A box in a padded array whose axes are in any order. Returns its span. */
static uint64_t draw_dims(uint64_t *random, struct gpurdma_layout *layout, uint64_t bytes,
                          uint64_t most_points)
{
    layout->dim_count = below(random, GPURDMA_DIMS_MAX + 1);
    for (size_t i = 0; i < layout->dim_count; i++) {
        layout->dims[i].count = take_divisor(random, &bytes, most_points);
        most_points /= layout->dims[i].count;
    }
    layout->bytes = bytes;
    uint64_t stride = one_in(random, 3) ? 2 * bytes : bytes;
    const uint64_t *order = random_order(random, layout->dim_count, layout->dim_count);
    for (size_t i = 0; i < layout->dim_count; i++) {
        struct gpurdma_dim *dim = &layout->dims[layout->dim_count - 1 - order[i]];
        dim->stride = stride + (one_in(random, 3) ? below(random, stride / 8 + 1) : 0);
        stride = dim->stride * dim->count;
    }
    return stride;
}

static void draw_pages(uint64_t *random, struct gpurdma_layout *layout, uint64_t size, struct stores stores)
{
    size_t room = stores.each[0]->size, regions = take_divisor(random, &size, stores.count);
    uint64_t most = PIECES_MOST / regions;
    if (regions > 1 || one_in(random, 2)) {
        const uint64_t *order = random_order(random, regions, stores.count);
        gpurdma_region **chosen = scoped_alloc(regions * sizeof(gpurdma_region *));
        for (size_t i = 0; i < regions; i++)
            chosen[i] = stores.each[order[i]]->region;
        layout->regions = chosen;
        layout->region_count = regions;
    }
    layout->count = take_divisor(random, &size, most);
    uint64_t span = draw_dims(random, layout, size, most / layout->count);
    layout->page_stride = span + (one_in(random, 2) ? below(random, span / 10 + 1) : 0);
    layout->offset = below(random, layout->page_stride - span + 1);
    layout->pages = random_order(random, layout->count, room / layout->page_stride);
}

/* Returns the span. */
static uint64_t draw_fields(uint64_t *random, struct gpurdma_layout *layout, uint64_t size)
{
    uint64_t record = size;
    layout->records = take_divisor(random, &record, PIECES_MOST / 16);
    layout->records *= take_divisor(random, &record, PIECES_MOST / 4 / layout->records);
    uint64_t even = record;
    bool mixed = one_in(random, 2), structs = one_in(random, 2);
    layout->count = mixed ? 1 + below(random, 10) : take_divisor(random, &even, 16);
    struct gpurdma_field *fields = scoped_alloc(layout->count * sizeof(*fields));
    uint64_t left = record, span = 0;
    for (size_t i = 0; i < layout->count; left -= fields[i++].bytes)
        fields[i].bytes = i + 1 == layout->count ? left : mixed ? below(random, left / 2 + 1) : even;
    const uint64_t *order = random_order(random, layout->count, layout->count);
    for (size_t i = 0; i < layout->count; i++) {
        struct gpurdma_field *field = &fields[order[i]];
        uint64_t gap = one_in(random, 4) ? below(random, field->bytes + 1) : 0;
        field->offset = span;
        span += (structs ? field->bytes : field->bytes * layout->records) + gap;
    }
    for (size_t i = 0; i < layout->count; i++)
        fields[i].stride = structs ? span : fields[i].bytes;
    layout->fields = fields;
    return structs ? span * layout->records : span;
}

/* Some pieces are empty, and some are neighbours. */
static void draw_list(uint64_t *random, struct gpurdma_layout *layout, uint64_t size, struct stores stores)
{
    size_t count = 1 + below(random, one_in(random, 2) ? 8 : 300), store = below(random, stores.count);
    struct gpurdma_piece *pieces = scoped_alloc(count * sizeof(*pieces));
    uint64_t stay = 1 + below(random, 40), offset = below(random, size);
    for (size_t i = 0; i < count; size -= pieces[i++].bytes) {
        if (one_in(random, stay))
            store = below(random, stores.count);
        pieces[i].region = stores.each[store]->region;
        pieces[i].bytes = i + 1 == count ? size : below(random, 2 * size / (count - i) + 1);
    }
    const uint64_t *order = random_order(random, count, count);
    for (size_t i = 0; i < count; i++) {
        struct gpurdma_piece *piece = &pieces[order[i]];
        piece->offset = offset + (one_in(random, 2) ? below(random, 2 * piece->bytes + 1) : 0);
        offset = piece->offset + piece->bytes;
    }
    layout->pieces = pieces;
    layout->count = count;
}

struct gpurdma_layout random_layout(uint64_t *random, unsigned kind, uint64_t size, struct stores stores)
{
    const struct store *store = stores.each[below(random, stores.count)];
    struct gpurdma_layout layout = {.size = sizeof(layout), .kind = kind, .region = store->region};
    uint64_t span = size;
    if (kind == GPURDMA_LAYOUT_CONTIGUOUS)
        layout.bytes = size;
    else if (kind == GPURDMA_LAYOUT_STRIDED)
        span = draw_dims(random, &layout, size, PIECES_MOST);
    else if (kind == GPURDMA_LAYOUT_FIELDS)
        span = draw_fields(random, &layout, size);
    else if (kind == GPURDMA_LAYOUT_PAGES)
        draw_pages(random, &layout, size, stores);
    else
        draw_list(random, &layout, size, stores);
    if (kind < GPURDMA_LAYOUT_PAGES)
        layout.offset = one_in(random, 8) ? store->size - span : below(random, store->size - span + 1);
    return layout;
}
