#include "gpu-agent/agent/walk.h"

#define ENDLESS (1U << 31)

_Static_assert(WALK_LEVELS_MAX == LAYOUT_DIMS_MAX + 1, "a level for the run, and one for each dimension");

struct divisor divisor_of(uint32_t value)
{
    uint32_t shift = value > 1 ? 32 - __builtin_clz(value - 1) : 0;
    return (struct divisor){value, howmany((uint64_t)ENDLESS << shift, value), shift};
}

static uint64_t *take_table(struct walk *walk, struct tables *tables, size_t count)
{
    uint64_t *words = tables->words + tables->count;
    walk->table = tables->address + tables->count * sizeof(*words);
    tables->count += count;
    return words;
}

static void note_stride(struct walk_traits *traits, uint64_t stride)
{
    traits->bits |= stride;
    traits->wide_strides |= stride > UINT32_MAX;
}

static void describe_offsets(struct walk *walk, struct walk_traits *traits, const uint64_t *offsets,
                             size_t count, struct tables *tables)
{
    if (count == 1) {
        walk->base += offsets[0];
        return;
    }
    uint64_t *table = take_table(walk, tables, count), bits = 0;
    for (size_t i = 0; i < count; i++)
        bits |= table[i] = offsets[i];
    walk->kind = WALK_PAGED;
    traits->bits |= bits;
}

/* The run comes first, as a dimension of bytes. Returns how many there are. */
static size_t list_dims(const struct layout *layout, struct dim dims[WALK_LEVELS_MAX])
{
    struct grid grid = layout->kind == LAYOUT_GRID ? *layout_grid(layout) : (struct grid){0};
    uint64_t unit = layout->unit;
    grid_simplify(&grid, &unit);
    dims[0] = (struct dim){unit, 1};
    for (size_t i = 0; i < grid.dim_count; i++)
        dims[grid.dim_count - i] = grid.dims[i];
    return grid.dim_count + 1;
}

static uint32_t find_pitch(const struct dim *dims, size_t count)
{
    uint64_t inner = dims[0].count, pitch = 0, closest = UINT64_MAX;
    for (size_t i = 1; i < count && inner <= MOVE_BYTES_MAX; inner *= dims[i++].count) {
        if (dims[i].stride && dims[i].stride < closest) {
            closest = dims[i].stride;
            pitch = i > 1 ? inner : 0;
        }
    }
    return pitch;
}

/* The dimensions that fit into 32 bits become levels. The walk ends where the next one starts over, so that
 * one needs no division, and those outside it do not change. */
static void describe_grid(struct walk *walk, struct walk_traits *traits, struct extent extent,
                          struct tables *tables)
{
    const struct layout *layout = extent.layout;
    const uint64_t *offsets = (const uint64_t *)((const char *)layout + layout_bytes(layout->kind, 0));
    struct dim dims[WALK_LEVELS_MAX];
    size_t count = list_dims(layout, dims), level = 0;
    uint64_t inner = 1, position = extent.position - layout->start;
    for (; level < count && dims[level].count <= MOVE_BYTES_MAX / inner; inner *= dims[level++].count) {
        walk->levels[level] = (struct level){dims[level].stride, divisor_of(dims[level].count)};
        note_stride(traits, level ? dims[level].stride : dims[level].count);
    }
    walk->level_count = level;
    walk->skip = position % inner;
    position /= inner;

    size_t entries = howmany(walk->skip + traits->size, inner);
    if (level < count) {
        uint64_t steps = dims[level].count - position % dims[level].count;
        traits->size = MIN(traits->size, steps * inner - walk->skip);
        walk->stride = level ? dims[level].stride : 0;
        note_stride(traits, walk->stride);
        entries = 1;
    }
    for (; level < count; position /= dims[level++].count)
        walk->base += position % dims[level].count * dims[level].stride;
    describe_offsets(walk, traits, offsets + position, entries, tables);
    traits->piece_bytes = MIN(dims[0].count, MOVE_BYTES_MAX);
    traits->pitch = find_pitch(dims, count);
}

static void describe_list(struct walk *walk, struct walk_traits *traits, struct extent extent,
                          struct tables *tables)
{
    const uint64_t *entry = extent.layout->words;
    uint64_t start = extent.layout->start, end = extent.position + traits->size;
    for (; entry[1] <= extent.position; entry += 2)
        start = entry[1];
    struct walk_piece *pieces = (struct walk_piece *)take_table(walk, tables, 0), *piece = pieces;
    for (; start < end; start = entry[1], entry += 2, piece++) {
        *piece =
            (struct walk_piece){MIN(entry[1], end) - extent.position, entry[0] + extent.position - start};
        traits->bits |= piece->end | piece->bias;
    }
    walk->kind = WALK_LIST;
    walk->piece_count = piece - pieces;
    tables->count += 2 * (size_t)walk->piece_count;
    traits->piece_bytes = traits->size / MAX(walk->piece_count, 1);
}

static void describe_run(struct walk *walk, struct walk_traits *traits, struct extent extent)
{
    struct cursor cursor;
    uint64_t offset = 0;
    cursor_start(&cursor, extent, traits->size);
    traits->size = cursor_next(&cursor, traits->size, &offset);
    walk->base += offset;
}

static void describe_fields(struct walk *walk, struct walk_traits *traits, struct extent extent,
                            struct tables *tables)
{
    const struct field *fields = layout_fields(extent.layout);
    size_t count = extent.layout->count, in_arrays = 0;
    uint64_t record_bytes = 0, start = 0, position = extent.position - extent.layout->start;
    for (size_t i = 0; i < count; i++)
        record_bytes += fields[i].bytes;
    if (!record_bytes || record_bytes > MOVE_BYTES_MAX) {
        describe_run(walk, traits, extent);
        return;
    }
    uint64_t *table = take_table(walk, tables, 3 * count), record = position / record_bytes;
    struct walk_piece *pieces = (struct walk_piece *)table;
    for (size_t i = 0; i < count; start += fields[i++].bytes) {
        struct field field = fields[i];
        pieces[i] = (struct walk_piece){start + field.bytes, field.offset + record * field.stride - start};
        table[2 * count + i] = field.stride;
        traits->bits |= pieces[i].end | pieces[i].bias;
        note_stride(traits, field.stride);
        in_arrays += field.stride < record_bytes;
    }
    walk->kind = WALK_FIELDS;
    walk->piece_count = count;
    walk->levels[0].count = divisor_of(record_bytes);
    walk->skip = position % record_bytes;
    traits->piece_bytes = record_bytes / count;
    traits->pitch = count > 1 && 2 * in_arrays >= count ? record_bytes : 0;
}

struct walk_traits walk_describe(struct walk *walk, uint64_t base, struct extent extent, uint64_t size,
                                 struct tables *tables)
{
    struct walk_traits traits = {.size = MIN(size, MOVE_BYTES_MAX), .piece_bytes = MOVE_BYTES_MAX};
    *walk = (struct walk){.kind = WALK_STRIDED, .base = base};
    if (!extent.layout)
        walk->base += extent.position;
    else if (extent.layout->kind == LAYOUT_LIST)
        describe_list(walk, &traits, extent, tables);
    else if (extent.layout->kind == LAYOUT_FIELDS)
        describe_fields(walk, &traits, extent, tables);
    else
        describe_grid(walk, &traits, extent, tables);
    traits.bits |= walk->base | walk->skip;
    return traits;
}

/* A step of pitch must change one level only, and by whole steps. It does so until that level starts over. */
uint32_t walk_period(const struct walk *walk, const struct walk_traits *traits, uint32_t pitch)
{
    if (walk->kind == WALK_LIST)
        return 1;
    uint32_t inner = walk->kind == WALK_FIELDS ? walk->levels[0].count.value : 1;
    uint64_t stride = walk->level_count ? walk->stride : 1;
    uint32_t period = walk->kind == WALK_PAGED ? 1 : ENDLESS;
    if (walk->kind == WALK_FIELDS)
        return inner == pitch && !traits->wide_strides ? ENDLESS : 1;
    for (size_t i = 0; i < walk->level_count; inner *= walk->levels[i++].count.value) {
        if (pitch % (inner * walk->levels[i].count.value)) {
            period = inner * walk->levels[i].count.value;
            stride = walk->levels[i].stride;
            break;
        }
    }
    return !traits->wide_strides && pitch / inner * stride <= UINT32_MAX ? period : 1;
}
