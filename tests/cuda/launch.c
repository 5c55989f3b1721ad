/* Launches are stream work. A few threads run the blocks, in a shuffled order. */
#include <setjmp.h>
#include <stdalign.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/cuda/memory.h"
#include "tests/cuda/module.h"
#include "tests/cuda/stream.h"

#define PARAMETER_BYTES_MAX 4096
#define PARAMETER_ALIGNMENT 16
#define SHARED_BYTES_MAX (48 * KIB)
#define RUNNERS 2
#define RESIDENT_BLOCKS 128           /* of a threaded kernel */
#define SHUFFLING_PRIME 2147483659ULL /* above any count of blocks that would ever end */

struct launch {
    struct work work;
    CUcontext context;
    const struct host_kernel *kernel;
    struct dimensions grid, block;
    void *parameters[KERNEL_PARAMETERS_MAX];
    alignas(PARAMETER_ALIGNMENT) char parameter_bytes[PARAMETER_BYTES_MAX +
                                                      KERNEL_PARAMETERS_MAX * PARAMETER_ALIGNMENT];

    /* While it runs. */
    struct window *windows; /* in the order of their addresses */
    size_t window_count;
    uint64_t block_count, blocks_taken, shuffle;
    CUresult fault;
};

struct runner {
    struct block block;
    jmp_buf fault;
};

/* Unlike a copy, a kernel reaches only what is mapped for its own context. */
static CUmemAccess_flags access_to(const struct range *range, CUcontext context)
{
    bool own = range->context == context, allowed;
    if (range->kind == RANGE_VMM)
        return range->access[context->gpu];
    if (range->kind == RANGE_ALIAS)
        allowed = range->host_flags & CU_MEMHOSTREGISTER_DEVICEMAP &&
                  (own || range->host_flags & CU_MEMHOSTREGISTER_PORTABLE);
    else if (range->kind == RANGE_HOST_ALLOC || range->kind == RANGE_MANAGED)
        allowed = true;
    else
        allowed = range->kind != RANGE_REGISTERED && (own || context->peers & 1U << range->gpu);
    if (!allowed || ipc_is_orphan(range))
        return CU_MEM_ACCESS_FLAGS_PROT_NONE;
    return range->host_flags & CU_MEMHOSTREGISTER_READ_ONLY ? CU_MEM_ACCESS_FLAGS_PROT_READ
                                                            : CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
}

static void list_windows(struct launch *launch)
{
    launch->windows = allocate((ranges.count + 1) * sizeof(struct window));
    for (size_t i = 0; i < ranges.count; i++) {
        const struct range *range = (const struct range *)ranges.items[i];
        CUmemAccess_flags access = access_to(range, launch->context);
        if (access)
            launch->windows[launch->window_count++] =
                (struct window){range->at.start, range->at.end - range->at.start, range->view,
                                access == CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
                                range->kind == RANGE_ALIAS || range->kind == RANGE_HOST_ALLOC};
    }
}

static void report(struct block *block, CUresult error, const char *why)
{
    if (!__atomic_exchange_n(&block->launch->fault, error, __ATOMIC_RELAXED))
        violation("in block %u,%u of %s, %s", block->index.x, block->index.y, block->launch->kernel->name,
                  why);
}

static _Noreturn void fault(struct block *block, CUresult error, const char *why)
{
    report(block, error, why);
    block->leave(block);
    abort();
}

static void leave_runner(struct block *block)
{
    longjmp(container_of(block, struct runner, block)->fault, 1);
}

void block_report(struct block *block, const char *why)
{
    report(block, CUDA_ERROR_LAUNCH_FAILED, why);
}

bool block_is_doomed(const struct block *block)
{
    return __atomic_load_n(&block->launch->fault, __ATOMIC_RELAXED);
}

void block_check_atomic(struct block *block, const void *word)
{
    for (size_t i = 0; i < block->launch->window_count; i++) {
        const struct window *window = &block->launch->windows[i];
        if (window->on_host && (uintptr_t)word - (uintptr_t)window->view < window->size)
            block_fault(block, "an atomic operation is on host memory, where it is not atomic for the CPU");
    }
}

void block_fault(struct block *block, const char *why)
{
    fault(block, CUDA_ERROR_LAUNCH_FAILED, why);
}

static int compare_to_window(const void *key, const void *element)
{
    const struct window *window = element;
    uint64_t address = *(const uint64_t *)key;
    return address < window->start ? -1 : address - window->start >= window->size;
}

void block_find_window(struct block *block, uint64_t address, size_t size, bool write)
{
    const struct launch *launch = block->launch;
    const struct window *window =
        bsearch(&address, launch->windows, launch->window_count, sizeof *window, compare_to_window);
    bool aligned = address % size == 0;
    if (aligned && window && range_fits(address - window->start, size, window->size) &&
        (window->writable || !write)) {
        block->recent[write] = *window;
        return;
    }
    char why[96];
    snprintf(why, sizeof why, "a %s of %zu bytes at %#llx is %s", write ? "store" : "load", size,
             (unsigned long long)address, aligned ? "out of bounds" : "misaligned");
    fault(block, aligned ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_ERROR_MISALIGNED_ADDRESS, why);
}

static void run_blocks(struct runner *runner)
{
    struct launch *launch = runner->block.launch;
    struct dimensions grid = launch->grid;
    uint64_t turn;
    while ((turn = __atomic_fetch_add(&launch->blocks_taken, 1, __ATOMIC_RELAXED)) < launch->block_count) {
        uint64_t mixed = turn * SHUFFLING_PRIME + launch->shuffle, number = mixed % launch->block_count;
        runner->block.index =
            (struct dimensions){number % grid.x, number / grid.x % grid.y, number / grid.x / grid.y};
        runner->block.shuffle = mixed;
        launch->kernel->run_block(&runner->block, launch->parameters);
    }
}

static void *start_runner(void *argument)
{
    struct launch *launch = argument;
    struct runner runner = {
        .block = {.size = launch->block, .grid = launch->grid, .launch = launch, .leave = leave_runner}};
    if (!setjmp(runner.fault))
        run_blocks(&runner);
    return NULL;
}

static void run_grid(struct launch *launch)
{
    pthread_t helpers[RESIDENT_BLOCKS - 1];
    size_t count = 0, runners = launch->kernel->threaded ? RESIDENT_BLOCKS : RUNNERS;
    while (count + 1 < MIN(runners, launch->block_count) &&
           !pthread_create(&helpers[count], NULL, start_runner, launch))
        count++;
    start_runner(launch);
    while (count)
        pthread_join(helpers[--count], NULL);
}

static void run_launch(struct work *work)
{
    struct launch *launch = (struct launch *)work;
    trace("begin kernel %s", launch->kernel->name);
    pause_unlocked((uint64_t)(settings()->copy_delay_us + settings()->sm_delay_us));
    if (should_fault()) {
        launch->fault = CUDA_ERROR_ILLEGAL_ADDRESS;
    } else {
        list_windows(launch);
        pthread_rwlock_rdlock(&views_in_use);
        pthread_mutex_unlock(&process.lock);
        run_grid(launch);
        pthread_rwlock_unlock(&views_in_use);
        pthread_mutex_lock(&process.lock);
        free(launch->windows);
    }
    process.fault = process.fault ?: launch->fault;
    trace("end kernel %s", launch->kernel->name);
}

static bool take_parameters(struct launch *launch, void **parameters)
{
    size_t total = 0;
    char *at = launch->parameter_bytes;
    for (size_t i = 0, bytes; (bytes = launch->kernel->parameter_bytes[i]); i++) {
        total += bytes;
        if (!parameters || !parameters[i] || total > PARAMETER_BYTES_MAX)
            return false;
        launch->parameters[i] = memcpy(at, parameters[i], bytes);
        at += roundup(bytes, PARAMETER_ALIGNMENT);
    }
    return true;
}

static bool is_within_limits(const struct launch *launch)
{
    struct dimensions grid = launch->grid, block = launch->block;
    uint64_t threads = (uint64_t)block.x * block.y * block.z;
    return launch->block_count && grid.x <= INT32_MAX && grid.y <= UINT16_MAX && grid.z <= UINT16_MAX &&
           threads && threads <= launch->kernel->threads_max &&
           (launch->kernel->threaded || threads == block.x);
}

CUresult cuLaunchKernel(CUfunction f, unsigned gridDimX, unsigned gridDimY, unsigned gridDimZ,
                        unsigned blockDimX, unsigned blockDimY, unsigned blockDimZ, unsigned sharedMemBytes,
                        CUstream hStream, void **kernelParams, void **extra)
{
    ENTER(NEED_CONTEXT);
    TRY(stream_resolve(&hStream));
    if (hStream->context != current_context() || !function_is_in(f, hStream->context))
        return CUDA_ERROR_INVALID_HANDLE;
    struct launch *launch = allocate(sizeof *launch);
    *launch = (struct launch){.work.run = run_launch,
                              .context = hStream->context,
                              .kernel = f->kernel,
                              .grid = {gridDimX, gridDimY, gridDimZ},
                              .block = {blockDimX, blockDimY, blockDimZ},
                              .block_count = (uint64_t)gridDimX * gridDimY * gridDimZ,
                              .shuffle = (uint32_t)random_id()};
    if (extra || sharedMemBytes > SHARED_BYTES_MAX || !is_within_limits(launch) ||
        !take_parameters(launch, kernelParams)) {
        free(launch);
        return CUDA_ERROR_INVALID_VALUE;
    }
    stream_submit(hStream, &launch->work);
    return CUDA_SUCCESS;
}
