#include "tests/fuzz/script.h"

#define HEAD(kind, count, unit) 0, (uint64_t)(count) << 32 | (kind), 0, unit
#define SAMPLE(...)                                                                                          \
    {                                                                                                        \
        sizeof((uint64_t[]){__VA_ARGS__}),                                                                   \
        {                                                                                                    \
            __VA_ARGS__                                                                                      \
        }                                                                                                    \
    }

const struct sample samples[] = {
    SAMPLE(BOUNDS_OFFSET),
    SAMPLE(HEAD(LAYOUT_PAGES, 2, 256), 4096, 512),
    SAMPLE(HEAD(LAYOUT_LIST, 2, 0), BOUNDS_OFFSET + 600, 100, BOUNDS_OFFSET, SAMPLE_BYTES),
    SAMPLE(HEAD(LAYOUT_GRID, 2, 4), 2, 8, 4, 8, 32, 0, 0, 0, 0, 0, 0, 0, 2048),
    SAMPLE(HEAD(LAYOUT_FIELDS, 2, 64), 0, 4, 4, 1024, 4, 4),
};
