#include "tests/chaos/area.h"

#include "tests/support/gpu_memory.h"

#define MARGIN ((size_t)64)
#define MARGIN_SEED UINT64_MAX

struct area area_new(struct worker *worker, enum memory kind, size_t size, bool registered)
{
    struct area area = {.kind = kind, .size = size};
    if (kind == MEMORY_MALLOC) {
        area.address = (uint8_t *)must_alloc(size + 2 * MARGIN) + MARGIN;
        pattern_fill(area.address - MARGIN, MARGIN, MARGIN_SEED, 0);
        pattern_fill(area.address + size, MARGIN, MARGIN_SEED, 0);
    } else if (kind == MEMORY_GPU_INTERIOR) {
        area.gpu = gpu_memory_new(kind, size, &area.address);
    } else {
        int device = kind == MEMORY_GPU ? 0 : GPURDMA_HOST;
        void *address;
        INSIST(worker, gpurdma_alloc(worker->client, device, size, &address, &area.region));
        area.address = address;
    }
    if (registered && !area.region)
        INSIST(worker, gpurdma_register(worker->client, area.address, size, 0, &area.region));
    if (area_work(kind) == WORK_GPU)
        area.mirror = must_alloc(size);
    return area;
}

bool area_is_callers(const struct area *area)
{
    return area->kind == MEMORY_MALLOC || area->kind == MEMORY_GPU_INTERIOR;
}

void area_release(struct area *area)
{
    if (area->region)
        must(gpurdma_release(area->region));
    area->region = NULL;
}

void area_free(struct area *area)
{
    area_release(area);
    if (area->kind == MEMORY_MALLOC) {
        if (pattern_match(area->address - MARGIN, MARGIN, MARGIN_SEED, 0) != MARGIN ||
            pattern_match(area->address + area->size, MARGIN, MARGIN_SEED, 0) != MARGIN)
            fail_because("the bytes around a region have been written");
        free(area->address - MARGIN);
    }
    if (area->gpu)
        gpu_memory_delete(area->gpu);
    free(area->mirror);
    *area = (struct area){0};
}

enum work area_work(enum memory kind)
{
    return kind == MEMORY_SHARED ? WORK_SHARED : kind == MEMORY_MALLOC ? WORK_MALLOC : WORK_GPU;
}

void area_fill(struct area *area, size_t offset, size_t size, uint64_t seed, uint64_t position)
{
    require(range_fits(offset, size, area->size));
    pattern_fill(area->mirror ?: area->address + offset, size, seed, position);
    if (area->mirror && size)
        gpu_memory_copy(area->address + offset, area->mirror, size);
}

const uint8_t *area_read(struct area *area, size_t offset, size_t size)
{
    require(range_fits(offset, size, area->size));
    if (area->mirror && size)
        gpu_memory_copy(area->mirror, area->address + offset, size);
    return area->mirror ?: area->address + offset;
}

bool area_holds(struct area *area, size_t offset, size_t size, uint64_t seed, uint64_t position)
{
    return pattern_match(area_read(area, offset, size), size, seed, position) == size;
}

void area_expect(struct area *area, size_t offset, size_t size, uint64_t seed, uint64_t position,
                 const char *what)
{
    size_t same = pattern_match(area_read(area, offset, size), size, seed, position);
    if (same != size)
        fail_because("wrong bytes in %s: of %zu at %zu in %s memory, the first %zu are right", what, size,
                     offset, memory_name(area->kind), same);
}
