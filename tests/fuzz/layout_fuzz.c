/* Encoded extents. Whatever passes the check is walked, sliced, copied and compared, and must agree with a
 * plain reading of the format. An input is a shape and two extents. */
#include <stdlib.h>

#include "tests/fuzz/script.h"

struct shape {
    uint16_t size, limit, cut;
    uint8_t first_words, streaming;
};

struct checked {
    uint64_t *words;
    struct extent extent;
    uint32_t *offsets; /* of each byte */
};

static unsigned compared;

static uint64_t offset_in_list(const struct layout *layout, uint64_t position)
{
    uint64_t start = layout->start;
    const uint64_t *piece = layout->words;
    for (; piece[1] <= position; piece += 2)
        start = piece[1];
    return piece[0] + position - start;
}

static uint64_t offset_in_grid(const struct layout *layout, uint64_t inside)
{
    const struct grid *grid = layout_grid(layout);
    uint64_t offset = inside % layout->unit, point = inside / layout->unit;
    for (size_t i = grid->dim_count; i-- > 0; point /= grid->dims[i].count)
        offset += point % grid->dims[i].count * grid->dims[i].stride;
    return offset + ((const uint64_t *)(grid + 1))[point];
}

static uint64_t offset_in_fields(const struct layout *layout, uint64_t inside)
{
    const struct field *field = layout_fields(layout);
    uint64_t record = field[0].bytes;
    for (size_t i = 1; i < layout->count; i++)
        record += field[i].bytes;
    uint64_t rest = inside % record;
    for (; rest >= field->bytes; field++)
        rest -= field->bytes;
    return field->offset + inside / record * field->stride + rest;
}

static uint64_t offset_of(struct extent extent, uint64_t byte)
{
    const struct layout *layout = extent.layout;
    uint64_t position = extent.position + byte;
    if (!layout)
        return position;
    uint64_t inside = position - layout->start;
    switch (layout->kind) {
    case LAYOUT_PAGES:
        return layout->words[inside / layout->unit] + inside % layout->unit;
    case LAYOUT_LIST:
        return offset_in_list(layout, position);
    case LAYOUT_GRID:
        return offset_in_grid(layout, inside);
    default:
        return offset_in_fields(layout, inside);
    }
}

static void check_walk(struct extent extent, uint64_t size, uint64_t skipped, const uint32_t *offsets)
{
    struct cursor cursor;
    uint64_t at = skipped;
    cursor_start(&cursor, extent, size);
    cursor_skip(&cursor, skipped);
    for (uint64_t offset, length; (length = cursor_next(&cursor, UINT64_MAX, &offset));)
        while (length--)
            invariant(at < size && offsets[at++] == offset++);
    invariant(at == size);
}

static void check_slice(const struct checked *side, struct shape shape)
{
    static uint64_t encoded[EXTENT_BYTES_MAX / sizeof(uint64_t)];
    struct extent rest = extent_after(side->extent, shape.cut), decoded;
    uint64_t size = extent_fit(rest, shape.size - shape.cut);
    invariant(size && extent_check(rest, size, shape.limit) == CAUSE_NONE);
    invariant(extent_decode(encoded, extent_encode(encoded, rest, size), size, shape.limit, &decoded) ==
              CAUSE_NONE);
    check_walk(decoded, size, 0, side->offsets + shape.cut);
}

static bool decode(struct checked *side, const uint8_t *bytes, size_t length, struct shape shape)
{
    side->words = memcpy(malloc(length + !length), bytes, length);
    if (extent_decode(side->words, length, shape.size, shape.limit, &side->extent))
        return false;
    side->offsets = malloc(shape.size * sizeof(uint32_t));
    for (uint64_t i = 0; i < shape.size; i++) {
        uint64_t offset = offset_of(side->extent, i);
        invariant(offset < shape.limit);
        side->offsets[i] = offset;
    }
    check_walk(side->extent, shape.size, shape.cut, side->offsets);
    check_slice(side, shape);
    invariant(extent_piece_bytes(side->extent, shape.size) - 1 < shape.size);
    return true;
}

/* Where a destination's pieces overlap each other, any of their bytes may win. */
static void check_copy(const struct checked *dst, const struct checked *src, struct shape shape)
{
    uint8_t *from = malloc(shape.limit), *to = calloc(1, shape.limit), *writes = calloc(1, shape.limit);
    for (size_t i = 0; i < shape.limit; i++)
        from[i] = 1 + i % 251;
    struct cursor reader, writer;
    cursor_start(&reader, src->extent, shape.size);
    cursor_start(&writer, dst->extent, shape.size);
    cursor_copy(to, &writer, from, &reader, shape.cut, shape.streaming & 1);
    cursor_copy(to, &writer, from, &reader, shape.size - shape.cut, shape.streaming & 1);

    bool overlap = false;
    for (size_t i = 0; i < shape.size; i++)
        writes[dst->offsets[i]] += writes[dst->offsets[i]] < 2;
    for (size_t i = 0; i < shape.size; i++) {
        invariant(writes[dst->offsets[i]] > 1 || to[dst->offsets[i]] == from[src->offsets[i]]);
        overlap |= writes[src->offsets[i]];
    }
    for (size_t i = 0; i < shape.limit; i++)
        invariant(!writes[i] == !to[i]);
    enum cause verdict = extents_overlap(0, dst->extent, 0, src->extent, shape.size);
    invariant(verdict == (overlap ? CAUSE_OVERLAP : CAUSE_NONE));
    compared++;
    free(from);
    free(to);
    free(writes);
}

void fuzz_open(void)
{
}

void fuzz_one(const uint8_t *bytes, size_t size)
{
    struct shape shape;
    take(&shape, sizeof(shape), &bytes, &size);
    shape.size = 1 + (shape.size - 1U) % (4 * KIB);
    shape.cut %= shape.size;
    size_t first = MIN(shape.first_words * sizeof(uint64_t), size);

    struct checked sides[2] = {0};
    bool sound = decode(&sides[0], bytes, first, shape);
    if (decode(&sides[1], bytes + first, size - first, shape) && sound)
        check_copy(&sides[0], &sides[1], shape);
    for (size_t i = 0; i < ARRAY_SIZE(sides); i++) {
        free(sides[i].words);
        free(sides[i].offsets);
    }
}

void fuzz_sow(void)
{
    const size_t count = ARRAY_SIZE(samples);
    for (size_t i = 0; i < count * count; i++) {
        const struct sample *dst = &samples[i / count], *src = &samples[i % count];
        struct shape shape = {SAMPLE_BYTES, 5 * KIB, 0, dst->size / sizeof(uint64_t), 0};
        uint8_t input[sizeof(shape) + 2 * sizeof(dst->words)], *end = mempcpy(input, &shape, sizeof(shape));
        end = mempcpy(mempcpy(end, dst->words, dst->size), src->words, src->size);
        seed(input, (size_t)(end - input));
    }
    invariant(compared == count * count);
}
