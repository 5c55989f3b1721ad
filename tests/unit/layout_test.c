/* Layouts, against a reference that knows the offset of every byte. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "proto/layout/layout.h"
#include "proto/layout/transpose.h"

#define ROUNDS 1000
#define REGION ((uint64_t)64 * 1024)
#define ENTRIES 40
#define PIECE_MAX 700
#define SAMPLE_MAX ((uint64_t)ENTRIES * PIECE_MAX)

static uint64_t below(unsigned short seed[3], uint64_t bound)
{
    return (uint64_t)nrand48(seed) * bound >> 31;
}

static uint8_t *random_bytes(unsigned short seed[3], size_t size)
{
    uint8_t *bytes = test_malloc(size);
    uint64_t state = nrand48(seed);
    for (size_t i = 0; i < size; i++) {
        state = state * 6364136223846793005U + 1;
        bytes[i] = state >> 56;
    }
    return bytes;
}

static struct layout *layout_new(enum layout_kind kind, uint32_t count, uint64_t unit)
{
    struct layout *layout = test_calloc(1, layout_bytes(kind, count));
    *layout = (struct layout){.kind = kind, .count = count, .unit = unit};
    return layout;
}

struct sample {
    struct layout *layout;
    struct extent extent;
    uint64_t size;
    uint32_t offsets[SAMPLE_MAX]; /* of each of the extent's bytes */
};

static uint64_t fill_layout(unsigned short seed[3], struct layout *layout, uint64_t longest,
                            uint32_t *offsets)
{
    uint64_t total = 0, previous_end = 0, *word = layout->words;
    for (size_t i = 0; i < layout->count; i++) {
        uint64_t length = layout->kind == LAYOUT_PAGES ? layout->unit : 1 + below(seed, longest);
        bool adjacent = !below(seed, 3) && previous_end + length <= REGION;
        uint64_t offset = adjacent ? previous_end : below(seed, REGION - length + 1);
        for (uint64_t byte = 0; byte < length; byte++)
            offsets[total++] = offset + byte;
        previous_end = offset + length;
        *word++ = offset;
        if (layout->kind == LAYOUT_LIST)
            *word++ = layout->start + total;
    }
    return total;
}

static uint64_t element_size(unsigned short seed[3])
{
    if (below(seed, 3))
        return (uint64_t)1 << below(seed, 5);
    return 1 + below(seed, below(seed, 2) ? 40 : 400);
}

/* A box in an array whose axes are in any order. Now and then a stride is arbitrary, so that points collide.
 */
static uint64_t fill_dims(unsigned short seed[3], struct grid *grid, uint64_t unit, uint64_t room)
{
    uint64_t stride = unit, span = unit;
    grid->dim_count = below(seed, LAYOUT_DIMS_MAX + 1);
    for (size_t i = 0; i < grid->dim_count; i++) {
        if (!below(seed, 4))
            stride += below(seed, 2) ? unit : below(seed, 9);
        uint64_t cap = below(seed, 2) ? 4 : 300, most = MIN(room / stride, cap);
        struct dim dim = {1 + below(seed, most), below(seed, 20) ? stride : below(seed, stride)};
        size_t place = below(seed, i + 1);
        grid->dims[i] = grid->dims[place];
        grid->dims[place] = dim;
        span += (dim.count - 1) * dim.stride;
        stride *= dim.count;
    }
    return span;
}

static uint64_t list_points(const struct layout *layout, uint64_t offset, uint32_t *offsets)
{
    const struct grid *grid = layout_grid(layout);
    uint64_t bytes = layout->unit;
    for (size_t d = 0; d < grid->dim_count; d++)
        bytes *= grid->dims[d].count;
    for (uint64_t i = 0; i < bytes; i++) {
        uint64_t rest = i / layout->unit;
        offsets[i] = offset + i % layout->unit;
        for (size_t d = grid->dim_count; d-- > 0; rest /= grid->dims[d].count)
            offsets[i] += rest % grid->dims[d].count * grid->dims[d].stride;
    }
    return bytes;
}

static uint64_t make_grid(unsigned short seed[3], struct sample *sample)
{
    struct layout *layout = layout_new(LAYOUT_GRID, 1 + below(seed, 6), element_size(seed));
    uint64_t *entries = layout->words + sizeof(struct grid) / 8, total = 0;
    uint64_t span = fill_dims(seed, (struct grid *)layout->words, layout->unit, SAMPLE_MAX / layout->count);
    for (size_t i = 0; i < layout->count; i++) {
        bool adjacent = i && below(seed, 2) && entries[i - 1] + 2 * span <= REGION;
        entries[i] = adjacent ? entries[i - 1] + span : below(seed, REGION - span + 1);
        total += list_points(layout, entries[i], sample->offsets + total);
    }
    sample->layout = layout;
    return total;
}

/* Fields of one size or of many, as structs or as arrays, with or without gaps. */
static uint64_t make_fields(unsigned short seed[3], struct sample *sample)
{
    struct layout *layout =
        layout_new(LAYOUT_FIELDS, 1 + below(seed, below(seed, 8) ? 12 : LAYOUT_FIELDS_MAX), 0);
    struct field *fields = (struct field *)layout->words;
    uint64_t record = 0, total = 0, at = below(seed, 1000), gap = below(seed, 2) ? 0 : below(seed, 4);
    bool mixed = below(seed, 2), structs = !below(seed, 3), aligned = below(seed, 2);
    for (size_t i = 0; i < layout->count; record += fields[i++].bytes)
        fields[i].bytes = !i || (mixed && below(seed, 2)) ? element_size(seed) : fields[i - 1].bytes;
    uint64_t stride = record + gap * layout->count;
    layout->unit = 1 + below(seed, SAMPLE_MAX / MAX(stride, 1));
    for (size_t i = 0; i < layout->count; i++) {
        fields[i].offset = at;
        fields[i].stride = structs ? stride : fields[i].bytes;
        at +=
            structs ? fields[i].bytes + gap : roundup(layout->unit * fields[i].bytes + gap, aligned ? 64 : 1);
    }
    for (uint64_t r = 0; r < layout->unit; r++)
        for (size_t i = 0; i < layout->count; i++)
            for (uint64_t byte = 0; byte < fields[i].bytes; byte++)
                sample->offsets[total++] = fields[i].offset + r * fields[i].stride + byte;
    sample->layout = layout;
    return total;
}

static struct sample *sample_new(unsigned short seed[3])
{
    struct sample *sample = test_calloc(1, sizeof(*sample));
    uint64_t longest = below(seed, 2) ? 40 : PIECE_MAX, kind = below(seed, 6), start = below(seed, 1000);
    uint64_t total = 1 + below(seed, ENTRIES * longest);
    if (kind >= LAYOUT_GRID) {
        total = kind == LAYOUT_FIELDS ? make_fields(seed, sample) : make_grid(seed, sample);
        sample->layout->start = start;
    } else if (kind) {
        sample->layout = layout_new(kind, 1 + below(seed, ENTRIES), 1 + below(seed, longest));
        sample->layout->start = start;
        total = fill_layout(seed, sample->layout, longest, sample->offsets);
    } else {
        start = below(seed, REGION - total + 1);
        for (uint64_t i = 0; i < total; i++)
            sample->offsets[i] = start + i;
    }
    uint64_t skipped = below(seed, 2) ? below(seed, total) : 0;
    sample->size = total - skipped - (below(seed, 2) ? below(seed, total - skipped) : 0);
    sample->extent = (struct extent){sample->layout, start + skipped};
    memmove(sample->offsets, sample->offsets + skipped, sample->size * sizeof(sample->offsets[0]));
    assert_int_equal(extent_check(sample->extent, sample->size, REGION), CAUSE_NONE);
    return sample;
}

static void sample_free(struct sample *sample)
{
    test_free(sample->layout);
    test_free(sample);
}

/* Takes the next piece, which must be as long as the limit and the offsets allow. */
static uint64_t expect_piece(struct cursor *cursor, uint64_t limit, const uint32_t *offsets, uint64_t left)
{
    uint64_t expected = 1, offset;
    while (expected < MIN(limit, left) && offsets[expected] == offsets[0] + expected)
        expected++;
    assert_int_equal(cursor_next(cursor, limit, &offset), expected);
    assert_int_equal(offset, offsets[0]);
    return expected;
}

static void expect_walk(struct extent extent, const uint32_t *offsets, uint64_t size)
{
    struct cursor cursor;
    uint64_t offset;
    cursor_start(&cursor, extent, size);
    for (uint64_t done = 0; done < size;)
        done += expect_piece(&cursor, UINT64_MAX, offsets + done, size - done);
    assert_int_equal(cursor_next(&cursor, UINT64_MAX, &offset), 0);
}

static void steps_skips_and_gathers_can_be_mixed(void **state)
{
    (void)state;
    unsigned short seed[3] = {1};
    uint8_t *region = random_bytes(seed, REGION), packed[2000];
    for (int round = 0; round < ROUNDS; round++) {
        struct sample *sample = sample_new(seed);
        struct cursor cursor;
        cursor_start(&cursor, sample->extent, sample->size);
        for (uint64_t done = 0; done < sample->size;) {
            uint64_t step = 1 + below(seed, below(seed, 2) ? 20 : sizeof(packed)), action = below(seed, 3);
            step = MIN(step, sample->size - done);
            if (action == 0) {
                step = expect_piece(&cursor, step, sample->offsets + done, sample->size - done);
            } else if (action == 1) {
                cursor_skip(&cursor, step);
            } else {
                cursor_gather(packed, region, &cursor, step);
                for (uint64_t i = 0; i < step; i++)
                    assert_int_equal(packed[i], region[sample->offsets[done + i]]);
            }
            done += step;
            assert_int_equal(cursor.left, sample->size - done);
        }
        sample_free(sample);
    }
    test_free(region);
}

static void copies_and_scatters_match_the_reference(void **state)
{
    (void)state;
    unsigned short seed[3] = {2};
    uint8_t *source = random_bytes(seed, REGION), *actual = test_calloc(1, REGION);
    uint8_t *expected = test_calloc(1, REGION);
    for (int round = 0; round < ROUNDS; round++) {
        struct sample *to = sample_new(seed), *from = sample_new(seed);
        uint64_t size = MIN(to->size, from->size);
        bool scatter = !below(seed, 4), streaming = below(seed, 2);
        struct cursor dst, src;
        cursor_start(&dst, to->extent, size);
        cursor_start(&src, from->extent, size);
        for (uint64_t done = 0, step; done < size; done += step) {
            step = 1 + below(seed, size - done);
            if (scatter)
                cursor_scatter(actual, &dst, source + done, step, streaming);
            else
                cursor_copy(actual, &dst, source, &src, step, streaming);
        }
        for (uint64_t i = 0; i < size; i++)
            expected[to->offsets[i]] = source[scatter ? i : from->offsets[i]];
        for (uint64_t i = 0; i < size; i++) /* a byte written twice may have either value */
            if (actual[to->offsets[i]] == source[scatter ? i : from->offsets[i]])
                expected[to->offsets[i]] = actual[to->offsets[i]];
        assert_int_equal(memcmp(actual, expected, REGION), 0);
        assert_int_equal(dst.left, 0);
        sample_free(to);
        sample_free(from);
    }
    test_free(source);
    test_free(actual);
    test_free(expected);
}

static void contiguous_copies_act_like_memmove(void **state)
{
    (void)state;
    unsigned short seed[3] = {3};
    uint8_t *actual = random_bytes(seed, 2 * REGION), *expected = test_malloc(2 * REGION);
    memcpy(expected, actual, 2 * REGION);
    for (int round = 0; round < ROUNDS; round++) {
        uint64_t range = (uint64_t)4 << below(seed, 15), size = below(seed, range);
        uint64_t to = below(seed, range), from = below(seed, range);
        struct cursor dst, src;
        cursor_start(&dst, (struct extent){NULL, to}, size);
        cursor_start(&src, (struct extent){NULL, from}, size);
        cursor_copy(actual, &dst, actual, &src, size, below(seed, 2));
        memmove(expected + to, expected + from, size);
        assert_int_equal(memcmp(actual, expected, 2 * REGION), 0);
    }
    test_free(actual);
    test_free(expected);
}

static void an_encoding_holds_only_the_entries_touched(void **state)
{
    (void)state;
    unsigned short seed[3] = {4};
    uint64_t encoded[EXTENT_BYTES_MAX / 8];
    for (int round = 0; round < ROUNDS; round++) {
        struct sample *sample = sample_new(seed);
        struct extent decoded;
        size_t length = extent_encode(encoded, sample->extent, sample->size);
        assert_int_equal(extent_decode(encoded, length, sample->size, REGION, &decoded), CAUSE_NONE);
        expect_walk(decoded, sample->offsets, sample->size);
        length = extent_encode(encoded, extent_after(sample->extent, sample->size - 1), 1);
        const struct layout *layout = sample->layout;
        size_t entries = layout && layout->kind == LAYOUT_FIELDS ? layout->count : 1;
        assert_int_equal(length, 8 + (layout ? layout_bytes(layout->kind, entries) : 0));
        assert_int_equal(extent_decode(encoded, length, 1, REGION, &decoded), CAUSE_NONE);
        expect_walk(decoded, sample->offsets + sample->size - 1, 1);
        length = extent_encode(encoded, extent_after(sample->extent, sample->size), 0);
        assert_int_equal(extent_decode(encoded, length, 0, REGION, &decoded), CAUSE_NONE);
        sample_free(sample);
    }
}

static void long_layouts_are_cut_to_fit(void **state)
{
    (void)state;
    enum { COUNT = 5000, UNIT = 3 };
    for (enum layout_kind kind = LAYOUT_PAGES; kind <= LAYOUT_GRID; kind++) {
        struct layout *layout = layout_new(kind, COUNT, UNIT);
        for (size_t i = 0; kind == LAYOUT_LIST && i < COUNT; i++)
            layout->words[2 * i + 1] = (i + 1) * UNIT;
        uint64_t encoded[EXTENT_BYTES_MAX / 8];
        struct extent extent = {layout, 1};
        uint64_t size = extent_fit(extent, COUNT * UNIT - 1);
        assert_in_range(extent_encode(encoded, extent, size), EXTENT_BYTES_MAX - 15, EXTENT_BYTES_MAX);
        assert_int_equal(extent_fit(extent, 10), 10);
        assert_int_equal(extent_fit((struct extent){layout, COUNT * UNIT - 2}, 2), 2);
        test_free(layout);
    }
    assert_int_equal(extent_fit((struct extent){NULL, 5}, UINT64_MAX), UINT64_MAX);
}

#define PAGES(count) (LAYOUT_PAGES | (uint64_t)(count) << 32)
#define LIST(count) (LAYOUT_LIST | (uint64_t)(count) << 32)
#define GRID(count) (LAYOUT_GRID | (uint64_t)(count) << 32)
#define FIELDS(count) (LAYOUT_FIELDS | (uint64_t)(count) << 32)
#define VAST (1ULL << 32)

static void malformed_encodings_are_refused(void **state)
{
    (void)state;
    static const struct {
        enum cause cause;
        size_t length;
        uint64_t size;
        uint64_t words[16]; /* position, kind and count, start, unit, entries */
    } cases[] = {
        {CAUSE_NONE, 8, 0, {100}},
        {CAUSE_NONE, 32, 0, {0, PAGES(0)}},
        {CAUSE_NONE, 48, 20, {0, PAGES(2), 0, 10, 0, 90}},
        {CAUSE_NONE, 64, 8, {7, LIST(2), 7, 0, 0, 10, 95, 15}},
        {CAUSE_INVALID, 0, 0, {0}},
        {CAUSE_INVALID, 7, 0, {0}},
        {CAUSE_INVALID, 24, 0, {0, PAGES(0)}},
        {CAUSE_INVALID, 32, 0, {0, 3}},
        {CAUSE_INVALID, 32, 0, {0, 5}},
        {CAUSE_INVALID, 32, 1, {0, PAGES(0), 0, 10}},
        {CAUSE_INVALID, 40, 1, {0, PAGES(1), 0, 0}},
        {CAUSE_INVALID, 40, 1, {0, PAGES(2), 0, 10}},
        {CAUSE_INVALID, 48, 1, {0, PAGES(1), 0, 10}},
        {CAUSE_INVALID, 48, 21, {0, PAGES(2), 0, 10, 0, 90}},
        {CAUSE_INVALID, 40, 1, {4, PAGES(1), 5, 10}},
        {CAUSE_INVALID, 40, UINT64_MAX, {2, PAGES(1), 0, 10}},
        {CAUSE_INVALID, 64, 1, {0, LIST(2), 0, 0, 0, 10, 0, 10}},
        {CAUSE_INVALID, 48, 0, {7, LIST(1), 7, 0, 0, 7}},
        {CAUSE_RANGE, 8, 1, {100}},
        {CAUSE_RANGE, 8, 2, {UINT64_MAX}},
        {CAUSE_RANGE, 48, 20, {0, PAGES(2), 0, 10, 0, 91}},
        {CAUSE_RANGE, 40, 1, {0, PAGES(1), 0, 101}},
        {CAUSE_RANGE, 48, 1, {0, PAGES(2), 0, 1ULL << 63}},
        {CAUSE_RANGE, 40, 1, {UINT64_MAX - 1, PAGES(1), UINT64_MAX - 1, 10}},
        {CAUSE_RANGE, 64, 8, {7, LIST(2), 7, 0, 0, 10, 96, 15}},
        {CAUSE_RANGE, 48, 2, {0, LIST(1), 0, 0, UINT64_MAX, 2}},
        {CAUSE_NONE, 128, 30, {0, GRID(1), 0, 5, 2, 2, 5, 3, 40, [15] = 10}},
        {CAUSE_RANGE, 128, 1, {0, GRID(1), 0, 5, 2, 2, 5, 3, 40, [15] = 11}},
        {CAUSE_INVALID, 128, 31, {0, GRID(1), 0, 5, 2, 2, 5, 3, 40}},
        {CAUSE_INVALID, 128, 0, {0, GRID(1), 0, 0}},
        {CAUSE_INVALID, 128, 0, {0, GRID(1), 0, 5, 1, 0, 5}},
        {CAUSE_INVALID, 128, 1, {0, GRID(1), 0, 5, 6, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1}},
        {CAUSE_RANGE, 128, 1, {0, GRID(1), 0, 1, 2, VAST, 0, VAST, 0}},
        {CAUSE_RANGE, 128, 1, {0, GRID(1), 0, 1, 1, VAST + 1, VAST}},
        {CAUSE_RANGE, 128, 1, {0, GRID(1), 0, 1, 2, 2, 1ULL << 63, 2, 1ULL << 63}},
        {CAUSE_NONE, 80, 60, {0, FIELDS(2), 0, 10, 0, 4, 4, 80, 2, 2}},
        {CAUSE_RANGE, 80, 1, {0, FIELDS(2), 0, 10, 0, 4, 4, 81, 2, 2}},
        {CAUSE_INVALID, 80, 61, {0, FIELDS(2), 0, 10, 0, 4, 4, 80, 2, 2}},
        {CAUSE_INVALID, 80, 1, {0, FIELDS(2), 0, 10, 0, 4, 4, 80, 2, 0}},
        {CAUSE_INVALID, 56, 0, {0, FIELDS(1), 0, 0, 0, 4, 4}},
        {CAUSE_INVALID, 32, 0, {0, FIELDS(0), 0, 1}},
        {CAUSE_RANGE, 56, 1, {0, FIELDS(1), 0, VAST + 1, 0, VAST, 1}},
        {CAUSE_RANGE, 56, 1, {0, FIELDS(1), 0, 2, UINT64_MAX, 1, 1}},
        {CAUSE_RANGE, 56, 1, {0, FIELDS(1), 0, 1ULL << 63, 0, 0, 2}},
        {CAUSE_RANGE, 80, 1, {0, FIELDS(2), 0, 1, 0, 0, UINT64_MAX, 0, 0, 2}},
        {CAUSE_TOO_BIG, 32, 1, {0, FIELDS(LAYOUT_FIELDS_MAX + 1)}},
        {CAUSE_TOO_BIG, 32, 1, {0, LIST(LAYOUT_ENTRIES_MAX + 1)}},
    };
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        struct extent extent = {NULL, 12345};
        enum cause cause = extent_decode(cases[i].words, cases[i].length, cases[i].size, 100, &extent);
        if (cause != cases[i].cause)
            fail_msg("case %zu gave cause %d", i, cause);
        assert_int_equal(extent.position, cause ? 12345 : cases[i].words[0]);
    }
}

static void one_bad_page_is_found_anywhere(void **state)
{
    (void)state;
    static const uint64_t limits[] = {4096, 1ULL << 63, UINT64_MAX};
    struct layout *layout = layout_new(LAYOUT_PAGES, 37, 16);
    struct extent extent = {layout, 0};
    for (size_t l = 0; l < ARRAY_SIZE(limits); l++)
        for (size_t i = 0; i < layout->count; i++) {
            layout->words[i] = limits[l] - 15;
            assert_int_equal(extent_check(extent, 37 * 16, limits[l]), CAUSE_RANGE);
            layout->words[i] = UINT64_MAX;
            assert_int_equal(extent_check(extent, 37 * 16, limits[l]), CAUSE_RANGE);
            layout->words[i] = limits[l] - 16;
            assert_int_equal(extent_check(extent, 37 * 16, limits[l]), CAUSE_NONE);
        }
    test_free(layout);
}

static void overlap_is_exact(void **state)
{
    (void)state;
    unsigned short seed[3] = {5};
    int overlaps = 0;
    for (int round = 0; round < 4 * ROUNDS; round++) {
        struct sample *a = sample_new(seed), *b = sample_new(seed);
        uint64_t size = MIN(a->size, b->size), shift = below(seed, REGION / 4);
        bool *taken = test_calloc(2, REGION), expected = false;
        for (uint64_t i = 0; i < size; i++)
            taken[a->offsets[i]] = true;
        for (uint64_t i = 0; i < size; i++)
            expected |= taken[shift + b->offsets[i]];
        assert_int_equal(extents_overlap(4096, a->extent, 4096 + shift, b->extent, size),
                         expected ? CAUSE_OVERLAP : CAUSE_NONE);
        overlaps += expected;
        test_free(taken);
        sample_free(a);
        sample_free(b);
    }
    assert_in_range(overlaps, ROUNDS / 4, 3 * ROUNDS);
}

static void pieces_that_only_touch_do_not_overlap(void **state)
{
    (void)state;
    struct layout *layout = layout_new(LAYOUT_PAGES, 2, 8);
    layout->words[0] = 16;
    struct extent extent = {layout, 0};
    assert_int_equal(extents_overlap(0, extent, 8, extent, 16), CAUSE_NONE);
    assert_int_equal(extents_overlap(0, extent, 7, extent, 16), CAUSE_OVERLAP);
    assert_int_equal(extents_overlap(0, extent, 9, extent, 16), CAUSE_OVERLAP);
    assert_int_equal(extents_overlap(0, extent, 0, extent, 0), CAUSE_NONE);
    test_free(layout);
}

static void a_check_looks_only_at_the_entries_touched(void **state)
{
    (void)state;
    struct layout *list = layout_new(LAYOUT_LIST, 3, 0);
    memcpy(list->words, (uint64_t[]){0, 10, 500, 20, 40, 30}, 6 * sizeof(uint64_t));
    assert_int_equal(extent_check((struct extent){list, 0}, 10, 50), CAUSE_NONE);
    assert_int_equal(extent_check((struct extent){list, 20}, 10, 50), CAUSE_NONE);
    assert_int_equal(extent_check((struct extent){list, 0}, 11, 50), CAUSE_RANGE);
    assert_int_equal(extent_check((struct extent){list, 19}, 2, 50), CAUSE_RANGE);
    test_free(list);
}

static struct layout *strided_new(uint64_t unit, struct dim outer, struct dim inner)
{
    struct layout *layout = layout_new(LAYOUT_GRID, 1, unit);
    *(struct grid *)layout->words = (struct grid){2, {outer, inner}};
    return layout;
}

/* Any of these would take hours point by point. */
static void huge_grids_are_never_expanded(void **state)
{
    (void)state;
    const uint64_t side = 1 << 20, size = 4 * side * side;
    struct layout *sparse = strided_new(4, (struct dim){side, 8}, (struct dim){side, 8 * side});
    struct layout *dense = strided_new(4, (struct dim){side, 4 * side}, (struct dim){side, 4});
    struct extent extent = {sparse, 0};
    assert_int_equal(extent_check(extent, size, 2 * size - 4), CAUSE_NONE);
    assert_int_equal(extent_check(extent, size, 2 * size - 5), CAUSE_RANGE);
    assert_int_equal(extent_fit(extent, size), size);
    assert_int_equal(extent_piece_bytes(extent, size), 4);
    assert_int_equal(extent_piece_bytes((struct extent){dense, 0}, size), size);
    struct cursor cursor;
    uint64_t offset;
    cursor_start(&cursor, extent, size);
    cursor_skip(&cursor, size - 3);
    assert_int_equal(cursor_next(&cursor, UINT64_MAX, &offset), 3);
    assert_int_equal(offset, 2 * size - 7);

    assert_int_equal(extents_overlap(0, extent, 4, extent, size), CAUSE_NONE);
    assert_int_equal(extents_overlap(0, extent, 2 * size, extent, size), CAUSE_NONE);
    assert_int_equal(extents_overlap(0, extent, 3, extent, size), CAUSE_OVERLAP);
    assert_int_equal(extents_overlap(0, extent, size + 8, extent, size), CAUSE_TOO_BIG);
    test_free(sparse);
    test_free(dense);
}

static void piece_lengths_count_merged_neighbours(void **state)
{
    (void)state;
    struct layout *pages = layout_new(LAYOUT_PAGES, 3000, 100), *fields = layout_new(LAYOUT_FIELDS, 2, VAST);
    for (size_t i = 0; i < pages->count; i++)
        pages->words[i] = i * 100 + i / 3;
    assert_int_equal(extent_piece_bytes((struct extent){pages, 0}, 300000), 300);
    assert_int_equal(extent_piece_bytes((struct extent){NULL, 5}, 77), 77);
    memcpy(fields->words, (struct field[]){{0, 8, 2}, {2, 8, 6}}, 2 * sizeof(struct field));
    assert_int_equal(extent_piece_bytes((struct extent){fields, 0}, 8 * VAST), 8 * VAST);
    memcpy(fields->words, (struct field[]){{0, 2, 2}, {2 * VAST, 6, 6}}, 2 * sizeof(struct field));
    assert_int_equal(extent_piece_bytes((struct extent){fields, 0}, 8 * VAST), 4);
    test_free(pages);
    test_free(fields);
}

static void check_kernel(unsigned short seed[3], transpose_kernel *kernel, enum direction direction)
{
    size_t size = (size_t)1 << below(seed, 5), count = 1 + below(seed, 40),
           rows = 1 + below(seed, 600 / size);
    size_t pitch = count * size + below(seed, 3), column_bytes = rows * size + below(seed, 3);
    size_t packed_at = count * column_bytes, total = packed_at + rows * pitch;
    char *actual = (char *)random_bytes(seed, total), *expected = test_malloc(total), *columns[40];
    memcpy(expected, actual, total);
    for (size_t c = 0; c < count; c++) {
        columns[c] = actual + c * column_bytes;
        for (size_t r = 0; r < rows; r++) {
            char *element = expected + c * column_bytes + r * size;
            char *packed = expected + packed_at + r * pitch + c * size;
            memcpy(direction == GATHER ? packed : element, direction == GATHER ? element : packed, size);
        }
    }
    kernel(&(struct matrix){columns, count, actual + packed_at, pitch, rows, size}, direction);
    assert_int_equal(memcmp(actual, expected, total), 0);
    test_free(actual);
    test_free(expected);
}

static void every_kernel_transposes(void **state)
{
    (void)state;
    unsigned short seed[3] = {6};
    for (int round = 0; round < ROUNDS; round++) {
        enum direction direction = round % 2 ? GATHER : SCATTER;
        check_kernel(seed, transpose_portable, direction);
        check_kernel(seed, transpose_best(), direction);
        check_kernel(seed, transpose, direction);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(steps_skips_and_gathers_can_be_mixed),
        cmocka_unit_test(copies_and_scatters_match_the_reference),
        cmocka_unit_test(contiguous_copies_act_like_memmove),
        cmocka_unit_test(an_encoding_holds_only_the_entries_touched),
        cmocka_unit_test(long_layouts_are_cut_to_fit),
        cmocka_unit_test(malformed_encodings_are_refused),
        cmocka_unit_test(one_bad_page_is_found_anywhere),
        cmocka_unit_test(overlap_is_exact),
        cmocka_unit_test(pieces_that_only_touch_do_not_overlap),
        cmocka_unit_test(a_check_looks_only_at_the_entries_touched),
        cmocka_unit_test(huge_grids_are_never_expanded),
        cmocka_unit_test(piece_lengths_count_merged_neighbours),
        cmocka_unit_test(every_kernel_transposes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
