#include "tests/support/layouts.h"

#include <string.h>

#include "tests/support/check.h"
#include "tests/support/cleanup.h"
#include "tests/support/client.h"
#include "tests/support/pattern.h"

/* Moves a layout's pieces, one by one, between the models and a stream; without a stream it only counts. */
struct walk {
    struct stores stores;
    uint8_t *stream;
    bool writing;
    uint64_t position;
};

static void walk_piece(struct walk *walk, const gpurdma_region *region, uint64_t offset, uint64_t bytes)
{
    size_t i = 0;
    while (walk->stores.each[i]->region != region)
        require(++i < walk->stores.count);
    const struct store *store = walk->stores.each[i];
    require(range_fits(offset, bytes, store->size));
    if (walk->stream && walk->writing)
        memcpy(store->model + offset, walk->stream + walk->position, bytes);
    else if (walk->stream)
        memcpy(walk->stream + walk->position, store->model + offset, bytes);
    walk->position += bytes;
}

static void walk_dims(struct walk *walk, const struct gpurdma_layout *layout, const gpurdma_region *region,
                      uint64_t page)
{
    uint64_t points = 1;
    for (size_t d = 0; d < layout->dim_count; d++)
        points *= layout->dims[d].count;
    for (uint64_t point = 0; point < points; point++) {
        uint64_t offset = page + layout->offset, rest = point;
        for (size_t d = layout->dim_count; d-- > 0; rest /= layout->dims[d].count)
            offset += rest % layout->dims[d].count * layout->dims[d].stride;
        walk_piece(walk, region, offset, layout->bytes);
    }
}

static uint64_t walk_layout(struct walk walk, const struct gpurdma_layout *layout)
{
    switch (layout->kind) {
    case GPURDMA_LAYOUT_CONTIGUOUS:
        walk_piece(&walk, layout->region, layout->offset, layout->bytes);
        break;
    case GPURDMA_LAYOUT_STRIDED:
        walk_dims(&walk, layout, layout->region, 0);
        break;
    case GPURDMA_LAYOUT_FIELDS:
        for (uint64_t r = 0; r < layout->records; r++)
            for (const struct gpurdma_field *field = layout->fields; field < layout->fields + layout->count;
                 field++)
                walk_piece(&walk, layout->region, layout->offset + field->offset + r * field->stride,
                           field->bytes);
        break;
    case GPURDMA_LAYOUT_PAGES:
        for (size_t r = 0; r < MAX(layout->region_count, 1); r++)
            for (size_t i = 0; i < layout->count; i++)
                walk_dims(&walk, layout, layout->region_count ? layout->regions[r] : layout->region,
                          layout->pages[i] * layout->page_stride);
        break;
    default:
        for (size_t i = 0; i < layout->count; i++)
            walk_piece(&walk, layout->pieces[i].region, layout->pieces[i].offset, layout->pieces[i].bytes);
    }
    return walk.position;
}

uint64_t model_copy(const struct gpurdma_layout *dst, struct stores dst_stores,
                    const struct gpurdma_layout *src, struct stores src_stores)
{
    uint64_t size = walk_layout((struct walk){.stores = src_stores}, src);
    require(walk_layout((struct walk){.stores = dst_stores}, dst) == size);
    uint8_t *stream = scoped_alloc(size + 1);
    walk_layout((struct walk){.stores = src_stores, .stream = stream}, src);
    walk_layout((struct walk){.stores = dst_stores, .stream = stream, .writing = true}, dst);
    cleanup_now(stream);
    return size;
}

static const char *describe(const struct gpurdma_layout *layout, struct stores stores)
{
    static const char *const names[LAYOUT_KINDS] = {"contiguous", "strided", "fields", "pages", "list"};
    return scoped_text("%s (%u dimensions, count %zu, %lu bytes each; first store %s)", names[layout->kind],
                       layout->dim_count, layout->count, layout->bytes,
                       store_kind_name(stores.each[0]->kind));
}

struct gpurdma_completion check_layout_copy(gpurdma_client *client, const struct gpurdma_layout *dst,
                                            struct stores dst_stores, const struct gpurdma_layout *src,
                                            struct stores src_stores, const struct gpurdma_copy_opts *opts)
{
    uint64_t size = model_copy(dst, dst_stores, src, src_stores);
    gpurdma_request request;
    must(gpurdma_copy_layout(dst, src, opts, &request));
    struct gpurdma_completion done = completion_of(client, request);
    const char *what = scoped_text("%lu bytes from %s to %s by \"%s\", flags %#x, chunks of %u", size,
                                   describe(src, src_stores), describe(dst, dst_stores), path_text(&done),
                                   opts ? opts->flags : 0, opts ? opts->chunk_bytes : 0);
    if (done.status != 0 || done.bytes != size)
        fail_because("%s: status %d after %lu bytes: %s", what, done.status, done.bytes, done.cause);
    stores_expect_models(dst_stores, what);
    return done;
}

void check_random_layouts(struct trials *trials, struct stores dst, struct stores src)
{
    static const unsigned src_flags[] = {0, GPURDMA_PACK_SRC, GPURDMA_NO_PACK_SRC};
    static const unsigned dst_flags[] = {0, GPURDMA_PACK_DST, GPURDMA_NO_PACK_DST};
    uint64_t mark = cleanup_mark(), *random = &trials->random, dice = random_next(random);
    unsigned pair = trials->count++ * 7; /* so that a few trials in a row vary both kinds */
    uint64_t size = random_layout_size(random, MIN(dst.each[0]->size, src.each[0]->size));
    struct gpurdma_layout to = random_layout(random, pair % LAYOUT_KINDS, size, dst);
    struct gpurdma_layout from = random_layout(random, pair / LAYOUT_KINDS % LAYOUT_KINDS, size, src);
    check_layout_copy(trials->client, &to, dst, &from, src,
                      OPTS(.flags = src_flags[dice % 3] | dst_flags[dice / 3 % 3],
                           .chunk_bytes = dice / 9 % 2 ? 1 + dice / 18 % (size + 4096) : 0,
                           .require_channels = trials->require_channels));
    cleanup_to(mark);
}
