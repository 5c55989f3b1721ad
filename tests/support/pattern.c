#include "tests/support/pattern.h"

#include <stdlib.h>
#include <string.h>

#include "tests/support/check.h"

#define GOLDEN_RATIO 0x9e3779b97f4a7c15ULL
#define BLOCK_BYTES (8 * KIB)
#define BLOCK_WORDS (BLOCK_BYTES / 8 + 1)

/* SplitMix64's finaliser. */
static inline __attribute__((always_inline)) uint64_t mix(uint64_t value)
{
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9ULL;
    value = (value ^ value >> 27) * 0x94d049bb133111ebULL;
    return value ^ value >> 31;
}

uint64_t random_next(uint64_t *state)
{
    return mix(*state += GOLDEN_RATIO);
}

/* Most of the tests' bytes are made here, where the sanitizers have nothing to find. */
__attribute__((no_sanitize("address", "thread", "undefined"), noinline)) static void
make_words(uint64_t words[BLOCK_WORDS], size_t count, uint64_t seed, uint64_t first)
{
    uint64_t state = mix(seed) + first * GOLDEN_RATIO;
    for (size_t i = 0; i < count; i++)
        words[i] = mix(state += GOLDEN_RATIO);
}

/* Returns the stream's bytes from position on, which lie in the block. */
static const uint8_t *make_block(uint64_t block[BLOCK_WORDS], size_t size, uint64_t seed, uint64_t position)
{
    if (!seed)
        return memset(block, 0, size);
    make_words(block, (position % 8 + size + 7) / 8, seed, position / 8);
    return (const uint8_t *)block + position % 8;
}

void pattern_fill(void *bytes, size_t size, uint64_t seed, uint64_t position)
{
    uint64_t block[BLOCK_WORDS];
    for (size_t done = 0; done < size; done += BLOCK_BYTES) {
        size_t length = MIN(size - done, BLOCK_BYTES);
        memcpy((uint8_t *)bytes + done, make_block(block, length, seed, position + done), length);
    }
}

size_t pattern_match(const void *bytes, size_t size, uint64_t seed, uint64_t position)
{
    const uint8_t *found = bytes;
    uint64_t block[BLOCK_WORDS];
    for (size_t done = 0; done < size; done += BLOCK_BYTES) {
        size_t length = MIN(size - done, BLOCK_BYTES);
        const uint8_t *expected = make_block(block, length, seed, position + done);
        if (memcmp(found + done, expected, length) == 0)
            continue;
        size_t same = 0;
        while (same < length - 1 && found[done + same] == expected[same])
            same++;
        return done + same;
    }
    return size;
}

void random_offsets(uint64_t *offsets, size_t count, size_t slots, uint64_t stride, uint64_t seed)
{
    require(count <= slots);
    uint64_t *left = must_alloc(slots * sizeof(*left));
    for (size_t i = 0; i < slots; i++)
        left[i] = i * stride;
    for (size_t i = 0; i < count; i++) {
        size_t chosen = i + random_next(&seed) % (slots - i);
        offsets[i] = left[chosen];
        left[chosen] = left[i];
    }
    free(left);
}
