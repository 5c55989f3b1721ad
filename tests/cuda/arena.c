/* The address space: spans of the arena, and the ranges that CUDA knows. */
#include "tests/cuda/memory.h"
#include "tests/cuda/stream.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define ARENA_SIZE ((uint64_t)128 << 30)
#define RESERVED (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)

struct intervals spans, ranges;
pthread_rwlock_t views_in_use = PTHREAD_RWLOCK_INITIALIZER;
static struct interval arena;

void arena_reserve(void)
{
    /* A random start makes addresses differ between processes even without ASLR. */
    uint64_t skip = (random_id() % 4096 + 1) * GRANULE;
    void *base = mmap(NULL, 2 * ARENA_SIZE, PROT_NONE, RESERVED, -1, 0);
    if (base == MAP_FAILED)
        die("cannot reserve 256 GiB of address space; raise ulimit -v");
    madvise(base, 2 * ARENA_SIZE, MADV_DONTDUMP);
    arena = (struct interval){(uintptr_t)base + skip, (uintptr_t)base + ARENA_SIZE};
}

bool arena_contains(uint64_t address)
{
    return address >= arena.start && address < arena.end;
}

char *view_of(uint64_t address)
{
    return (char *)(uintptr_t)(address + ARENA_SIZE);
}

/* An old size of 0 duplicates a shared mapping, so imported memory needs no fd. */
void view_map(uint64_t address, const struct backing *backing)
{
    if (mremap(backing->bytes, 0, backing->size, MREMAP_MAYMOVE | MREMAP_FIXED, view_of(address)) ==
        MAP_FAILED)
        die("mremap: %s", strerror(errno));
}

void view_unmap(struct interval at)
{
    if (mmap(view_of(at.start), at.end - at.start, PROT_NONE, RESERVED | MAP_FIXED, -1, 0) == MAP_FAILED)
        die("mmap: %s", strerror(errno));
}

struct span *span_create(size_t size, size_t alignment)
{
    if (size > ARENA_SIZE || alignment > ARENA_SIZE)
        return NULL;
    size = roundup(size, GRANULE);
    uint64_t start = intervals_gap(&spans, arena, size, alignment > GRANULE ? alignment : GRANULE);
    if (!start)
        return NULL;
    struct span *span = allocate(sizeof *span);
    span->at = (struct interval){start, start + size};
    intervals_add(&spans, &span->at);
    return span;
}

void span_destroy(struct span *span)
{
    if (span->backing) {
        view_unmap(span->at);
        backing_collect(span->backing);
    }
    intervals_remove(&spans, &span->at);
    free(span);
}

struct range *range_create(enum range_kind kind, uint64_t start, size_t size, CUcontext context)
{
    static uint64_t last_id;
    struct range *range = allocate(sizeof *range);
    *range = (struct range){
        .at = {start, start + size},
        .kind = kind,
        .id = ++last_id,
        .view = arena_contains(start) ? view_of(start) : (char *)(uintptr_t)start,
        .gpu = context ? context->gpu : -1,
        .context = context,
        .span = intervals_find(&spans, start),
        .import.fd = -1,
    };
    range->backing = range->span ? range->span->backing : NULL;
    intervals_add(&ranges, &range->at);
    return range;
}

static void release_memory(struct range *range)
{
    if (range->kind == RANGE_MANAGED || range->kind == RANGE_HOST_ALLOC)
        munmap(range->view, range->at.end - range->at.start);
    if (range->kind == RANGE_VMM) {
        view_unmap(range->at);
        range->backing->mappings--;
        backing_collect(range->backing);
    }
    if (range->exported) {
        ipc_withdraw(range);
        range->span->takes_small = false; /* others may still reach these bytes */
    }
    if (range->import.fd >= 0)
        close(range->import.fd);
}

static void forget(struct range *range)
{
    struct span *span = range->span;
    intervals_remove(&ranges, &range->at);
    if (span && !span->reservation && !intervals_overlap(&ranges, span->at.start, span->at.end))
        span_destroy(span);
    free(range);
}

void range_destroy(struct range *range)
{
    /* Waits out running copies. No more can start while the caller has the process lock. */
    pthread_rwlock_wrlock(&views_in_use);
    pthread_rwlock_unlock(&views_in_use);
    release_memory(range);
    if (range->twin)
        forget(range->twin);
    forget(range);
}

struct range *range_drained(uint64_t start, enum range_kind kind)
{
    struct range *range = intervals_find(&ranges, start);
    if (!range || range->at.start != start || range->kind != kind)
        return NULL;
    uint64_t id = range->id;
    CUcontext context = range->context;
    if (kind == RANGE_IPC)
        pause_unlocked((uint64_t)settings()->close_delay_us);
    context_drain(context);
    range = intervals_find(&ranges, start); /* draining let other threads in */
    return range && range->id == id ? range : NULL;
}

bool range_is_host(const struct range *range)
{
    return range->kind == RANGE_HOST_ALLOC || range->kind == RANGE_REGISTERED || range->kind == RANGE_ALIAS;
}

void context_free_memory(CUcontext context)
{
    uint64_t from = 0;
    for (struct range *range; (range = intervals_overlap(&ranges, from, UINT64_MAX));) {
        from = range->at.end;
        if (range->context == context)
            range_destroy(range);
    }
}

__attribute__((destructor)) static void report_leaks(void)
{
    if (!process.initialised || process.forked || !settings()->leaks)
        return;
    pthread_mutex_lock(&process.lock);
    if (ranges.count || spans.count || backings.count)
        violation("leaked at exit: %zu ranges, %zu address spans, %zu physical allocations", ranges.count,
                  spans.count, backings.count);
    pthread_mutex_unlock(&process.lock);
}
