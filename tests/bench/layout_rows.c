/* Copies with layouts between two daemons, each beside a contiguous copy of as many bytes. */
#include <string.h>

#include "tests/bench/nodes.h"
#include "tests/support/check.h"
#include "tests/support/cleanup.h"
#include "tests/support/pattern.h"

#define LAYERS 60
#define PAGES_A_LAYER 534 /* 32,040 in all */
#define POOL_PAGES 640    /* of a layer */
#define TOKENS_A_PAGE 16
#define TOKEN_BYTES KIB
#define PAGE (TOKENS_A_PAGE * TOKEN_BYTES)
#define FIELDS 8
#define FIELD_BYTES 4
#define RECORD_BYTES (FIELDS * FIELD_BYTES)
#define SHIFT (4 * KIB)
#define SHIFTS 61

struct kv_work {
    unsigned split; /* into how many ranks' heads */
};

struct rig {
    struct two_ends ends; /* contiguous; the source has room for the shifts */
    uint64_t size;
    uint64_t pass; /* changes which bytes go where, so that an earlier pass's do not pass the check */

    struct buffer *src_layers[LAYERS], *dst_layers[LAYERS];
    gpurdma_region *from[LAYERS], *to[LAYERS];
    uint64_t src_pages[PAGES_A_LAYER], dst_pages[PAGES_A_LAYER];
    uint64_t pages, slice_bytes;
    uint64_t call_ns; /* of the latest request */

    struct buffer *transposed;
};

static struct rig *rig_new(const struct series *series, uint64_t size, uint64_t contiguous_bytes)
{
    struct rig *rig = scoped_alloc(sizeof(*rig));
    rig->size = size;
    rig->ends = two_ends_new(series, (struct route){0},
                             (struct end){MEMORY_SHARED, contiguous_bytes + SHIFTS * SHIFT},
                             (struct end){MEMORY_SHARED, contiguous_bytes});
    return rig;
}

static uint64_t next_shift(struct rig *rig)
{
    return ++rig->pass % SHIFTS * SHIFT;
}

static void send_contiguous(const struct rig *rig, gpurdma_region *from, uint64_t offset)
{
    await_bytes(rig->ends.client, copy_start(rig->ends.to, 0, from, offset, rig->size, NULL), rig->size);
}

static double measure_contiguous(const struct series *series, unsigned setting)
{
    struct rig *rig = series->rig;
    uint64_t shift = next_shift(rig), began = clock_now();
    (void)setting;
    send_contiguous(rig, rig->ends.from, shift);
    uint64_t took = clock_now() - began;
    require(memcmp(rig->ends.dst->address, rig->ends.src->address + shift, rig->size) == 0);
    return mib_per_second(rig->size, took);
}

static void check_pages(const struct rig *rig, uint64_t slice_offset)
{
    uint64_t slice = rig->slice_bytes;
    for (unsigned layer = 0; layer < LAYERS; layer++) {
        for (uint64_t page = 0; page < rig->pages; page++) {
            const uint8_t *dst =
                rig->dst_layers[layer]->address + rig->dst_pages[page] * TOKENS_A_PAGE * slice;
            const uint8_t *src = rig->src_layers[layer]->address + rig->src_pages[page] * PAGE + slice_offset;
            for (unsigned token = 0; token < TOKENS_A_PAGE; token++)
                require(memcmp(dst + token * slice, src + token * TOKEN_BYTES, slice) == 0);
        }
    }
}

/* Returns the time taken. */
static uint64_t move_pages(struct rig *rig)
{
    uint64_t slice = rig->slice_bytes, pool = rig->src_layers[0]->size / PAGE;
    random_offsets(rig->src_pages, rig->pages, pool, 1, ++rig->pass);
    random_offsets(rig->dst_pages, rig->pages, pool, 1, ++rig->pass);
    struct gpurdma_layout dst = {.size = sizeof(dst),
                                 .kind = GPURDMA_LAYOUT_PAGES,
                                 .bytes = TOKENS_A_PAGE * slice,
                                 .count = rig->pages,
                                 .pages = rig->dst_pages,
                                 .page_stride = TOKENS_A_PAGE * slice,
                                 .regions = rig->to,
                                 .region_count = LAYERS};
    struct gpurdma_layout src = dst;
    src.pages = rig->src_pages;
    src.page_stride = PAGE;
    src.regions = rig->from;
    if (slice < TOKEN_BYTES) {
        src.offset = slice;
        src.bytes = slice;
        src.dims[src.dim_count++] = (struct gpurdma_dim){TOKENS_A_PAGE, TOKEN_BYTES};
    }
    gpurdma_request request;
    uint64_t began = clock_now();
    must(gpurdma_copy_layout(&dst, &src, NULL, &request));
    rig->call_ns = clock_now() - began;
    await_bytes(rig->ends.client, request, rig->size);
    uint64_t took = clock_now() - began;
    check_pages(rig, src.offset);
    return took;
}

static struct rig *kv_rig_new(const struct series *series, bool with_contiguous)
{
    const struct kv_work *work = series->work;
    uint64_t pages = series->rehearsal ? PAGES_A_LAYER / 32 : PAGES_A_LAYER;
    uint64_t pool = series->rehearsal ? POOL_PAGES / 32 : POOL_PAGES;
    uint64_t size = LAYERS * pages * PAGE / work->split;
    struct rig *rig = rig_new(series, size, with_contiguous ? size : PAGE);
    rig->pages = pages;
    rig->slice_bytes = TOKEN_BYTES / work->split;

    gpurdma_region *owned[LAYERS];
    for (unsigned layer = 0; layer < LAYERS; layer++) {
        rig->src_layers[layer] = buffer_new(rig->ends.client, MEMORY_SHARED, pool * PAGE, 100 + layer);
        rig->dst_layers[layer] =
            buffer_new(rig->ends.dst->client, MEMORY_SHARED, pool * PAGE / work->split, 0);
        rig->from[layer] = rig->src_layers[layer]->region;
        owned[layer] = rig->dst_layers[layer]->region;
    }
    char token[GPURDMA_TOKEN_MAX];
    must(gpurdma_share_set(owned, LAYERS, GPURDMA_WRITE, token));
    must(gpurdma_attach_set(rig->ends.client, token, 0, rig->to, LAYERS));
    move_pages(rig);
    if (with_contiguous)
        send_contiguous(rig, rig->ends.from, 0);
    return rig;
}

static void *prepare_kv(const struct series *series)
{
    return kv_rig_new(series, true);
}

static void *prepare_kv_call(const struct series *series)
{
    return kv_rig_new(series, false);
}

static double measure_kv(const struct series *series)
{
    struct rig *rig = series->rig;
    return mib_per_second(rig->size, move_pages(rig));
}

static double measure_kv_call(const struct series *series)
{
    struct rig *rig = series->rig;
    move_pages(rig);
    return (double)rig->call_ns / MICROSECOND;
}

static void transpose(const struct rig *rig, gpurdma_region *to, uint64_t shift)
{
    uint64_t records = rig->size / RECORD_BYTES;
    struct gpurdma_field structs[FIELDS], arrays[FIELDS];
    for (unsigned i = 0; i < FIELDS; i++) {
        structs[i] = (struct gpurdma_field){i * FIELD_BYTES, RECORD_BYTES, FIELD_BYTES};
        arrays[i] = (struct gpurdma_field){i * records * FIELD_BYTES, FIELD_BYTES, FIELD_BYTES};
    }
    struct gpurdma_layout dst = {.size = sizeof(dst),
                                 .kind = GPURDMA_LAYOUT_FIELDS,
                                 .region = to,
                                 .count = FIELDS,
                                 .fields = arrays,
                                 .records = records};
    struct gpurdma_layout src = dst;
    src.region = rig->ends.from;
    src.offset = shift;
    src.fields = structs;
    gpurdma_request request;
    must(gpurdma_copy_layout(&dst, &src, NULL, &request));
    await_bytes(rig->ends.client, request, rig->size);
}

static void check_arrays(const struct rig *rig, uint64_t shift)
{
    uint64_t records = rig->size / RECORD_BYTES;
    const uint32_t *structs = (const uint32_t *)(rig->ends.src->address + shift);
    const uint32_t *arrays = (const uint32_t *)rig->ends.dst->address;
    for (uint64_t record = 0; record < records; record++)
        for (unsigned field = 0; field < FIELDS; field++)
            require(arrays[field * records + record] == structs[record * FIELDS + field]);
}

static double move_records(struct rig *rig, bool in_two_steps)
{
    uint64_t shift = next_shift(rig), began = clock_now();
    transpose(rig, in_two_steps ? rig->transposed->region : rig->ends.to, shift);
    if (in_two_steps)
        send_contiguous(rig, rig->transposed->region, 0);
    uint64_t took = clock_now() - began;
    check_arrays(rig, shift);
    return mib_per_second(rig->size, took);
}

static void *prepare_records(const struct series *series)
{
    uint64_t size = series->rehearsal ? 8 * MIB : 256 * MIB;
    struct rig *rig = rig_new(series, size, size);
    transpose(rig, rig->ends.to, 0);
    return rig;
}

static void *prepare_records_in_two_steps(const struct series *series)
{
    struct rig *rig = prepare_records(series);
    rig->transposed = buffer_new(rig->ends.client, MEMORY_SHARED, rig->size, 0);
    transpose(rig, rig->transposed->region, 0);
    return rig;
}

static double measure_records(const struct series *series)
{
    return move_records(series->rig, false);
}

static double measure_records_in_two_steps(const struct series *series, unsigned setting)
{
    (void)setting;
    return move_records(series->rig, true);
}

static const struct peer contiguous = {.name = "contiguous", .measure = measure_contiguous};
static const struct peer two_steps = {.name = "transpose, send", .measure = measure_records_in_two_steps};
static const struct kv_work whole_pages = {1}, quarter_pages = {4};

static const struct row rows[] = {
    {"KV request, 60 x 534 pages of 16 KiB", MIB_PER_SECOND, ON_HOST, 0.8, &contiguous, &whole_pages,
     prepare_kv, measure_kv},
    {"KV request, the call", MICROSECONDS, ON_HOST, 100, NULL, &whole_pages, prepare_kv_call,
     measure_kv_call},
    {"KV request, heads split 1:4, 256-byte slices", MIB_PER_SECOND, ON_HOST, 0.45, &contiguous,
     &quarter_pages, prepare_kv, measure_kv},
    {"structs to arrays, 8 fields, 256 MiB", MIB_PER_SECOND, ON_HOST, 0.65, &contiguous, NULL,
     prepare_records, measure_records},
    {"structs to arrays, against two steps", MIB_PER_SECOND, ON_HOST, 1, &two_steps, NULL,
     prepare_records_in_two_steps, measure_records},
};

const struct rows layout_rows = {rows, ARRAY_SIZE(rows)};
