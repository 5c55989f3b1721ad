/*
 * Device pointers lie in an arena that the CPU cannot touch. Their bytes are in memfds (backings), mapped at
 * a fixed distance in a second arena (the view), which only the double uses.
 */
#pragma once

#include "tests/cuda/double.h"
#include "tests/cuda/intervals.h"

#define GRANULE (2 * MIB)
#define CONTEXT_SYNC_MEMOPS 0x80U /* CU_CTX_SYNC_MEMOPS, which CUDA 12.0's header lacks */

/* Physical memory. A CUmemGenericAllocationHandle points to one. */
struct backing {
    struct interval key; /* its own address, so that handles can be checked */
    uint64_t id;
    size_t size;
    int gpu;
    int fd; /* -1 if imported */
    char *bytes;
    unsigned handles, mappings;
    bool kept; /* the keeper serves it to other users */
    CUmemAllocationProp properties;
};

/* A piece of the arena: a VMM reservation, a block of allocations, or a host range's alias. */
struct span {
    struct interval at;
    bool reservation;
    bool takes_small; /* a block with room for more allocations */
    CUcontext context;
    struct backing *backing;
};

enum range_kind {
    RANGE_DEVICE,
    RANGE_POOL,
    RANGE_MANAGED,
    RANGE_IPC,
    RANGE_VMM,
    RANGE_HOST_ALLOC,
    RANGE_REGISTERED,
    RANGE_ALIAS
};

/* Addresses that CUDA knows and can copy. */
struct range {
    struct interval at;
    enum range_kind kind;
    uint64_t id;
    char *view;
    int gpu;
    CUcontext context; /* NULL for VMM, as in the driver */
    struct span *span;
    struct backing *backing;
    bool sync_memops, exported;
    unsigned host_flags;
    struct range *twin;                 /* a registered range's alias, and the reverse */
    CUmemAccess_flags access[MAX_GPUS]; /* VMM */
    struct {
        uint64_t process, id;
        unsigned opens;
        int fd; /* kept only to see the exporter die, else -1 */
    } import;
};

extern struct intervals spans, ranges, backings;
/* Read-held by work that touches views without the process lock. */
extern pthread_rwlock_t views_in_use;

void arena_reserve(void);
bool arena_contains(uint64_t address);
char *view_of(uint64_t address);
void view_map(uint64_t address, const struct backing *backing);
void view_unmap(struct interval at);
struct span *span_create(size_t size, size_t alignment); /* NULL if the arena is full */
void span_destroy(struct span *span);
struct range *range_create(enum range_kind kind, uint64_t start, size_t size, CUcontext context);
void range_destroy(struct range *range);
/* The range that starts exactly there, after waiting for its context's work, or NULL. */
struct range *range_drained(uint64_t start, enum range_kind kind);
bool range_is_host(const struct range *range);
void context_free_memory(CUcontext context);

CUresult backing_create(int gpu, size_t size, struct backing **backing);
CUresult backing_import(int fd, int gpu, size_t size, struct backing **backing);
void backing_collect(struct backing *backing); /* frees it if nothing refers to it */
void poison(char *bytes, size_t size);
int reopen(int fd); /* another open file description of the same memfd */
/* Has the keeper serve the backing until the exclusive flock on lease is gone. The keeper's id is process.id.
 */
CUresult keeper_deposit(int lease, const struct backing *backing);

void ipc_withdraw(const struct range *range);
bool ipc_is_orphan(const struct range *range);

enum side { SIDE_HOST, SIDE_DEVICE, SIDE_ANY };

/* One end of some stream work. */
struct operand {
    uint64_t address, size;
    uint64_t identity; /* changes if the memory is freed or replaced; 0 for pageable memory */
    char *view;
    int gpu; /* -1 for host memory */
    bool sync_memops;
};

CUresult operand_resolve(CUcontext context, uint64_t address, uint64_t size, enum side side, bool write,
                         struct operand *operand);
/* Checks, when the work runs, that the memory is still there. If not, the process faults. */
bool operand_is_live(const struct operand *operand);
