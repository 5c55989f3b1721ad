/* Copying between extents on the CPU. */
#include <stdalign.h>

#include "proto/layout/exchange.h"

#define CONTIGUOUS 0 /* in place of a layout's kind */
#define BOUNCE_BYTES (16 * KIB)
#define LONG_PIECE (2 * KIB) /* pays for finding its place in a grid or among fields */

/* A cursor's state apart from the bytes that are copied, so that the compiler can keep it in registers. */
struct walk {
    char *base, *at;
    uint64_t run;
    const uint64_t *word, *words_end;
    uint64_t unit;
    uint64_t position; /* of a list: where the next entry starts */
};

ALWAYS_INLINE size_t entry_words(unsigned kind)
{
    return kind == LAYOUT_LIST ? 2 : 1;
}

ALWAYS_INLINE struct walk walk_begin(const void *base, const struct cursor *cursor, unsigned kind)
{
    struct walk walk = {.base = (char *)base, .at = (char *)base + cursor->offset, .run = cursor->run};
    if (kind != CONTIGUOUS) {
        const struct layout *layout = cursor->layout;
        walk.word = layout->words + cursor->entry * entry_words(kind);
        walk.words_end = layout->words + layout->count * entry_words(kind);
        walk.unit = layout->unit;
        walk.position = entry_start(layout, cursor->entry);
    }
    return walk;
}

ALWAYS_INLINE void walk_end(const struct walk *walk, struct cursor *cursor, unsigned kind, uint64_t size)
{
    cursor->offset = walk->at - walk->base;
    cursor->run = kind == CONTIGUOUS ? cursor->run - size : walk->run;
    cursor->left -= size;
    if (kind != CONTIGUOUS)
        cursor->entry = (walk->word - cursor->layout->words) / entry_words(kind);
}

/* Takes the length of the piece at hand as a guess for the one ahead. */
ALWAYS_INLINE void prefetch_ahead(const struct walk *walk, unsigned kind)
{
    ptrdiff_t distance = PREFETCH_PIECES * entry_words(kind);
    if (unlikely(walk->words_end - walk->word <= distance))
        return;
    const char *piece = walk->base + walk->word[distance];
    __builtin_prefetch(piece);
    if (unlikely(walk->run > CACHE_LINE))
        for (size_t at = CACHE_LINE; at < MIN(walk->run, PREFETCH_BYTES); at += CACHE_LINE)
            __builtin_prefetch(piece + at);
}

/* Enters the next piece if this one is used up, and returns how many of the wanted bytes lie in a row. */
ALWAYS_INLINE uint64_t walk_reach(struct walk *walk, unsigned kind, uint64_t wanted, bool streaming)
{
    if (kind == CONTIGUOUS)
        return wanted;
    if (likely(!walk->run)) {
        walk->at = walk->base + walk->word[0];
        walk->run = kind == LAYOUT_LIST ? walk->word[1] - walk->position : walk->unit;
        walk->position += walk->run;
        if (!streaming || walk->run < STREAMING_MIN) /* a streaming store has to evict a cached line */
            prefetch_ahead(walk, kind);
        walk->word += entry_words(kind);
    }
    return MIN(wanted, walk->run);
}

/* The kinds are constants, so each pair of them gets a loop of its own. */
ALWAYS_INLINE void copy_as(void *dst_base, struct cursor *dst, unsigned dst_kind, const void *src_base,
                           struct cursor *src, unsigned src_kind, uint64_t size, bool streaming)
{
    struct walk to = walk_begin(dst_base, dst, dst_kind), from = walk_begin(src_base, src, src_kind);
    for (uint64_t left = size; left;) {
        uint64_t length = walk_reach(&from, src_kind, walk_reach(&to, dst_kind, left, streaming), false);
        move_piece(to.at, from.at, length, streaming);
        to.at += length;
        to.run -= length;
        from.at += length;
        from.run -= length;
        left -= length;
    }
    walk_end(&to, dst, dst_kind, size);
    walk_end(&from, src, src_kind, size);
}

ALWAYS_INLINE void copy_to(void *dst_base, struct cursor *dst, unsigned dst_kind, const void *src_base,
                           struct cursor *src, uint64_t size, bool streaming)
{
    if (!src->layout)
        copy_as(dst_base, dst, dst_kind, src_base, src, CONTIGUOUS, size, streaming);
    else if (src->layout->kind == LAYOUT_PAGES)
        copy_as(dst_base, dst, dst_kind, src_base, src, LAYOUT_PAGES, size, streaming);
    else
        copy_as(dst_base, dst, dst_kind, src_base, src, LAYOUT_LIST, size, streaming);
}

static void copy_listed(void *dst_base, struct cursor *dst, const void *src_base, struct cursor *src,
                        uint64_t size, bool streaming)
{
    if (!dst->layout)
        copy_to(dst_base, dst, CONTIGUOUS, src_base, src, size, streaming);
    else if (dst->layout->kind == LAYOUT_PAGES)
        copy_to(dst_base, dst, LAYOUT_PAGES, src_base, src, size, streaming);
    else
        copy_to(dst_base, dst, LAYOUT_LIST, src_base, src, size, streaming);
}

static void exchange(char *base, struct cursor *cursor, char *packed, uint64_t size, enum direction direction)
{
    if (!is_computed(cursor->layout)) {
        struct cursor flat = {.run = size, .left = size};
        if (direction == GATHER)
            copy_listed(packed, &flat, base, cursor, size, false);
        else
            copy_listed(base, cursor, packed, &flat, size, direction == SCATTER_STREAMING);
        return;
    }
    if (cursor->layout->kind == LAYOUT_GRID)
        exchange_grid(base, cursor_extent(cursor), packed, size, direction);
    else
        exchange_fields(base, cursor_extent(cursor), packed, size, direction);
    cursor_skip(cursor, size);
}

/* Takes the next piece if it is long, or all that is wanted. */
static uint64_t take_long_piece(struct cursor *cursor, uint64_t wanted, uint64_t *offset)
{
    struct cursor ahead = *cursor;
    uint64_t length = cursor_next(&ahead, wanted, offset);
    if (length < MIN(wanted, LONG_PIECE))
        return 0;
    *cursor = ahead;
    return length;
}

/* A long piece of one side is the packed form of the other's bytes. Else they meet in the first-level cache.
 */
static void copy_computed(char *dst_base, struct cursor *dst, char *src_base, struct cursor *src,
                          uint64_t size, bool streaming)
{
    enum direction scatter = streaming ? SCATTER_STREAMING : SCATTER;
    for (uint64_t offset, length; size; size -= length) {
        if ((length = take_long_piece(src, size, &offset))) {
            exchange(dst_base, dst, src_base + offset, length, scatter);
        } else if ((length = take_long_piece(dst, size, &offset))) {
            exchange(src_base, src, dst_base + offset, length, GATHER);
        } else {
            alignas(CACHE_LINE) char bounce[BOUNCE_BYTES];
            length = MIN(size, sizeof(bounce));
            exchange(src_base, src, bounce, length, GATHER);
            exchange(dst_base, dst, bounce, length, scatter);
        }
    }
}

void cursor_copy(void *dst_base, struct cursor *dst, const void *src_base, struct cursor *src, uint64_t size,
                 bool streaming)
{
    size = MIN(size, MIN(dst->left, src->left));
    if (!size)
        return;
    if (is_computed(dst->layout) || is_computed(src->layout))
        copy_computed(dst_base, dst, (char *)src_base, src, size, streaming);
    else
        copy_listed(dst_base, dst, src_base, src, size, streaming);
    if (streaming)
        stream_fence();
}

void cursor_gather(void *packed, const void *src_base, struct cursor *src, uint64_t size)
{
    struct cursor dst = {.run = size, .left = size, .end = size};
    cursor_copy(packed, &dst, src_base, src, size, false);
}

void cursor_scatter(void *dst_base, struct cursor *dst, const void *packed, uint64_t size, bool streaming)
{
    struct cursor src = {.run = size, .left = size, .end = size};
    cursor_copy(dst_base, dst, packed, &src, size, streaming);
}
