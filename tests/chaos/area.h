/* A worker's memory of any kind. Unlike a buffer, it may be used on any thread, and be made amid faults. */
#pragma once

#include "tests/chaos/worker.h"

struct area {
    enum memory kind;
    size_t size;
    uint8_t *address;
    gpurdma_region *region; /* NULL if it is not registered */
    struct gpu_memory *gpu;
    uint8_t *mirror; /* on the host, of GPU memory */
};

/* Memory from gpurdma_alloc is registered in any case. */
struct area area_new(struct worker *worker, enum memory kind, size_t size, bool registered);
/* Whether the memory outlives its region. */
bool area_is_callers(const struct area *area);
void area_release(struct area *area);
/* Also checks the bytes around malloc memory. It may have been freed before. */
void area_free(struct area *area);
enum work area_work(enum memory kind);

void area_fill(struct area *area, size_t offset, size_t size, uint64_t seed, uint64_t position);
const uint8_t *area_read(struct area *area, size_t offset, size_t size);
bool area_holds(struct area *area, size_t offset, size_t size, uint64_t seed, uint64_t position);
void area_expect(struct area *area, size_t offset, size_t size, uint64_t seed, uint64_t position,
                 const char *what);
