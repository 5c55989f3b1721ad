/* Whether two sides share a byte. Coarse views, whose cost does not grow with the number of a grid's points
 * or of records, can prove that they do not. Only if those fail are pieces compared. */
#include <stdlib.h>

#include "proto/layout/entries.h"

#define QUICK_PIECES 16384
#define GLANCE_SPANS 4096 /* of sides that are too big to compare in full */

struct span {
    uint64_t space, start, end;
};

struct side {
    const struct stretch *stretches;
    size_t count;
};

enum view {
    HULLS,    /* each entry from its first byte to its last */
    RESIDUES, /* each entry's first piece, modulo a period that divides every stride */
    PIECES,
};

/* Shows spans to `visit`, until that returns true or the budget is used up. */
struct tour {
    enum view view;
    uint64_t period;
    uint64_t budget;
    bool (*visit)(struct tour *tour, struct span span);
    struct span *spans;
    size_t count;
    struct span first, past_last;
    bool met;
};

static bool show_span(struct tour *tour, struct span span)
{
    if (!tour->budget)
        return true;
    tour->budget--;
    return tour->visit(tour, span);
}

static bool show(struct tour *tour, const struct stretch *stretch, uint64_t offset, uint64_t length)
{
    uint64_t start = stretch->base + offset, period = tour->period;
    if (tour->view != RESIDUES)
        return show_span(tour, (struct span){stretch->space, start, start + length});
    start %= period;
    uint64_t head = MIN(length, period - start);
    return show_span(tour, (struct span){stretch->space, start, start + head}) ||
           (head < length && show_span(tour, (struct span){stretch->space, 0, length - head}));
}

static bool show_pieces(struct tour *tour, const struct stretch *stretch)
{
    struct cursor cursor;
    cursor_start(&cursor, stretch->extent, stretch->size);
    for (uint64_t offset, length; (length = cursor_next(&cursor, UINT64_MAX, &offset));)
        if (show(tour, stretch, offset, length))
            return true;
    return false;
}

static bool show_grids(struct tour *tour, const struct stretch *stretch)
{
    const struct layout *layout = stretch->extent.layout;
    struct entries touched = entries_touched(stretch->extent, stretch->size);
    uint64_t bytes, length = layout->unit;
    if (tour->view == HULLS)
        grid_measure(layout_grid(layout), layout->unit, &bytes, &length);
    for (uint32_t i = 0; i < touched.count; i++)
        if (show(tour, stretch, entry_offset(layout, touched.first + i), length))
            return true;
    return false;
}

static bool show_fields(struct tour *tour, const struct stretch *stretch)
{
    const struct layout *layout = stretch->extent.layout;
    uint64_t further = tour->view == HULLS ? layout->unit - 1 : 0;
    for (size_t i = 0; i < layout->count; i++) {
        struct field field = layout_fields(layout)[i];
        if (show(tour, stretch, field.offset, further * field.stride + field.bytes))
            return true;
    }
    return false;
}

static bool show_stretch(struct tour *tour, const struct stretch *stretch)
{
    const struct layout *layout = stretch->extent.layout;
    if (tour->view == PIECES || !is_computed(layout) || !stretch->size)
        return show_pieces(tour, stretch);
    return layout->kind == LAYOUT_GRID ? show_grids(tour, stretch) : show_fields(tour, stretch);
}

/* Returns whether it ended early. */
static bool show_side(struct tour *tour, struct side side, uint64_t budget)
{
    tour->budget = budget;
    for (size_t i = 0; i < side.count; i++)
        if (show_stretch(tour, &side.stretches[i]))
            return true;
    return false;
}

static int compare_starts(const void *left, const void *right)
{
    const struct span *a = left, *b = right;
    if (a->space != b->space)
        return a->space > b->space ? 1 : -1;
    return (a->start > b->start) - (a->start < b->start);
}

/* A span that starts where this one ends. */
static struct span past(struct span span)
{
    return (struct span){.space = span.space, .start = span.end};
}

static bool is_before(struct span a, struct span b)
{
    return compare_starts(&a, &b) < 0;
}

static bool survey(struct tour *tour, struct span span)
{
    if (!tour->count++ || is_before(span, tour->first))
        tour->first = span;
    if (is_before(tour->past_last, past(span)))
        tour->past_last = past(span);
    return false;
}

static bool collect(struct tour *tour, struct span span)
{
    tour->spans[tour->count++] = span;
    return false;
}

/* Spans of one side may overlap each other, so each end becomes the highest end so far. */
static void sort_spans(struct span *spans, size_t count)
{
    size_t sorted = 1;
    while (sorted < count && compare_starts(&spans[sorted - 1], &spans[sorted]) <= 0)
        sorted++;
    if (sorted < count)
        qsort(spans, count, sizeof(*spans), compare_starts);
    for (size_t i = 1; i < count; i++)
        if (spans[i].space == spans[i - 1].space)
            spans[i].end = MAX(spans[i].end, spans[i - 1].end);
}

static bool probe(struct tour *tour, struct span span)
{
    const struct span *sorted = tour->spans;
    size_t low = 0, high = tour->count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (is_before(sorted[middle], past(span)))
            low = middle + 1;
        else
            high = middle;
    }
    tour->met = low && sorted[low - 1].space == span.space && sorted[low - 1].end > span.start;
    return tour->met;
}

/* Compares the first spans of each side. */
static enum cause search(struct tour tour, struct side few, size_t few_count, struct side many,
                         size_t many_count)
{
    tour.spans = calloc(few_count, sizeof(*tour.spans));
    if (!tour.spans)
        return CAUSE_NO_MEMORY;
    tour.visit = collect;
    show_side(&tour, few, few_count);
    sort_spans(tour.spans, tour.count);
    tour.visit = probe;
    show_side(&tour, many, many_count);
    free(tour.spans);
    return tour.met ? CAUSE_OVERLAP : CAUSE_NONE;
}

static enum cause compare(struct side a, struct side b, enum view view, uint64_t period, uint64_t most)
{
    const struct tour tour = {.view = view, .period = period, .visit = survey};
    struct tour one = tour, other = tour;
    if (show_side(&one, a, most) || show_side(&other, b, most)) {
        enum cause cause = search(tour, a, GLANCE_SPANS, b, GLANCE_SPANS);
        return cause ? cause : CAUSE_TOO_BIG;
    }
    if (!one.count || !other.count || !is_before(other.first, one.past_last) ||
        !is_before(one.first, other.past_last))
        return CAUSE_NONE;
    return one.count <= other.count ? search(tour, a, one.count, b, other.count)
                                    : search(tour, b, other.count, a, one.count);
}

static uint64_t gcd(uint64_t a, uint64_t b)
{
    while (b) {
        uint64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

/* Takes the side's strides into a greatest common divisor, and notes whether it has any. */
static uint64_t fold_strides(struct side side, uint64_t period, bool *computed)
{
    for (size_t i = 0; i < side.count; i++) {
        const struct layout *layout = side.stretches[i].extent.layout;
        if (!is_computed(layout))
            continue;
        *computed = true;
        for (size_t f = 0; layout->kind == LAYOUT_FIELDS && f < layout->count; f++)
            period = gcd(period, layout_fields(layout)[f].stride);
        for (size_t d = 0; layout->kind == LAYOUT_GRID && d < layout_grid(layout)->dim_count; d++)
            period = gcd(period, layout_grid(layout)->dims[d].stride);
    }
    return period;
}

enum cause stretches_overlap(const struct stretch *a, size_t a_count, const struct stretch *b, size_t b_count,
                             uint64_t most_pieces)
{
    struct side one = {a, a_count}, other = {b, b_count};
    bool computed = false;
    uint64_t period = fold_strides(other, fold_strides(one, 0, &computed), &computed);
    if (computed && compare(one, other, HULLS, 0, most_pieces) == CAUSE_NONE)
        return CAUSE_NONE;
    if (period > 1 && compare(one, other, RESIDUES, period, most_pieces) == CAUSE_NONE)
        return CAUSE_NONE;
    return compare(one, other, PIECES, 0, most_pieces);
}

enum cause extents_overlap(uint64_t base_a, struct extent a, uint64_t base_b, struct extent b, uint64_t size)
{
    if (!a.layout && !b.layout) {
        uint64_t one = base_a + a.position, other = base_b + b.position;
        return MAX(one, other) - MIN(one, other) < size ? CAUSE_OVERLAP : CAUSE_NONE;
    }
    return stretches_overlap(&(struct stretch){0, base_a, a, size}, 1, &(struct stretch){0, base_b, b, size},
                             1, QUICK_PIECES);
}
