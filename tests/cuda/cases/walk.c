/* Walks at positions that only copies of many gigabytes reach. Strides of 0 keep the memory small. */
#include "tests/cuda/cases/rig.h"

#include <string.h>

#include "gpu-agent/agent/launch.h"
#include "gpu-agent/kernels/image.h"

#define MEMORY_BYTES (64 * KIB)
#define COPY_BYTES 20000U
#define MANY (3ULL << 31)

#define LOAD_KERNEL(name) OK(cuModuleGetFunction(&kernels[KERNEL_##name], module, #name));

static void gather_by_kernel(uint8_t *found, const uint8_t *memory, struct extent extent)
{
    CUmodule module;
    CUfunction kernels[KERNEL_COUNT];
    OK(cuModuleLoadData(&module, layout_kernels_image));
    LAYOUT_KERNELS(LOAD_KERNEL)
    struct copy_side dst = {.base = (uintptr_t)found}, src = {.base = (uintptr_t)memory};
    cursor_start(&dst.cursor, (struct extent){0}, COPY_BYTES);
    cursor_start(&src.cursor, extent, COPY_BYTES);
    while (dst.cursor.left) {
        uint64_t *words = pinned(LAUNCH_TABLE_BYTES);
        struct launch launch = {.tables = {words, (uintptr_t)words, 0}};
        uint32_t bytes = launch_add(&launch, &dst, &src, dst.cursor.left);
        assert_in_range(bytes, 1, dst.cursor.left);
        assert_int_equal(launch_queue(cuda, &launch, kernels, NULL), CUDA_SUCCESS);
        cursor_skip(&dst.cursor, bytes);
        cursor_skip(&src.cursor, bytes);
    }
    OK(cuCtxSynchronize());
}

/* Compares with the CPU's walk, across that position. */
static void check_around(const struct layout *layout, uint64_t position)
{
    uint8_t *memory = pinned(MEMORY_BYTES), *found = pinned(COPY_BYTES), expected[COPY_BYTES];
    for (size_t i = 0; i < MEMORY_BYTES; i++)
        memory[i] = i * 2654435761U >> 13;
    for (uint64_t before = COPY_BYTES / 2; before <= COPY_BYTES / 2 + 1; before++) {
        struct extent extent = {layout, position - before};
        struct cursor cursor;
        assert_int_equal(extent_check(extent, COPY_BYTES, MEMORY_BYTES), CAUSE_NONE);
        cursor_start(&cursor, extent, COPY_BYTES);
        cursor_gather(expected, memory, &cursor, COPY_BYTES);
        gather_by_kernel(found, memory, extent);
        assert_memory_equal(found, expected, COPY_BYTES);
    }
}

static void grids_of_more_than_32_bits(void)
{
    struct layout *layout = pinned(layout_bytes(LAYOUT_GRID, 2));
    const struct grid grid = {4, {{3, 4000}, {MANY, 0}, {20, 4}, {30, 100}}};
    const uint64_t offsets[] = {16, 30000}, block = MANY * 20 * 30 * 4;
    *layout = (struct layout){.kind = LAYOUT_GRID, .count = 2, .unit = 4};
    memcpy(layout->words, &grid, sizeof grid);
    memcpy((char *)layout->words + sizeof grid, offsets, sizeof offsets);
    for (uint64_t half = 1; half < 12; half++)
        check_around(layout, half * block / 2);
}

static void fields_of_more_than_32_bits(void)
{
    const struct field fields[] = {{100, 0, 8}, {0, 0, 4}, {1000, 0, 12}};
    struct layout *layout = pinned(layout_bytes(LAYOUT_FIELDS, ARRAY_SIZE(fields)));
    *layout = (struct layout){.kind = LAYOUT_FIELDS, .count = ARRAY_SIZE(fields), .unit = MANY};
    memcpy(layout->words, fields, sizeof fields);
    check_around(layout, 1ULL << 32);
    check_around(layout, 24ULL << 32);
}

void kernels_walk_layouts_of_more_than_32_bits(void)
{
    start_cuda();
    grids_of_more_than_32_bits();
    fields_of_more_than_32_bits();
}
