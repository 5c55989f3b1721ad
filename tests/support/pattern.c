#include "tests/support/pattern.h"

#include <stdlib.h>
#include <string.h>

#include "tests/support/check.h"

#define GOLDEN_RATIO 0x9e3779b97f4a7c15ULL

/* SplitMix64's finaliser. */
static uint64_t mix(uint64_t value)
{
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9ULL;
    value = (value ^ value >> 27) * 0x94d049bb133111ebULL;
    return value ^ value >> 31;
}

uint64_t random_next(uint64_t *state)
{
    return mix(*state += GOLDEN_RATIO);
}

void pattern_fill(void *bytes, size_t size, uint64_t seed, uint64_t position)
{
    if (!seed) {
        memset(bytes, 0, size);
        return;
    }
    uint8_t *out = bytes;
    uint64_t state = mix(seed) + position / 8 * GOLDEN_RATIO, word = random_next(&state);
    size_t done = MIN(size, 8 - position % 8);
    memcpy(out, (uint8_t *)&word + position % 8, done);
    for (; size - done >= 8; done += 8) {
        word = random_next(&state);
        memcpy(out + done, &word, 8);
    }
    word = random_next(&state);
    memcpy(out + done, &word, size - done);
}

size_t pattern_match(const void *bytes, size_t size, uint64_t seed, uint64_t position)
{
    const uint8_t *found = bytes;
    uint8_t expected[4096];
    for (size_t done = 0; done < size; done += sizeof(expected)) {
        size_t length = MIN(size - done, sizeof(expected));
        pattern_fill(expected, length, seed, position + done);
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
