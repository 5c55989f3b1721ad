/* What the tests of stream order share. On the double they run with one hardware queue, where a library that
 * needed the GPU to let a stream go on would hang. */
#pragma once

#include "tests/system/gpu_cases.h"

#ifdef HAVE_CUDA

#define ON(lane, ...) OPTS(.flags = GPURDMA_ON_STREAM, .stream = (lane)->stream, __VA_ARGS__)
#define CUDA(call) must_cuda(cuda_driver()->call)
#define LANE_BYTES (8 * MIB)

/* A stream, and pinned memory for its earlier and later work. */
struct lane {
    CUstream stream;
    uint8_t *pinned;
    size_t used;
    uint32_t *open;
};

static inline void use_one_hardware_queue(void)
{
    setenv("CUDA_DOUBLE_ONE_QUEUE", "1", 0);
}

static inline uint8_t *lane_take(struct lane *lane, size_t size)
{
    require(lane->used + size <= LANE_BYTES);
    lane->used += roundup(size, 64);
    return lane->pinned + lane->used - roundup(size, 64);
}

static inline void lane_go_on(struct lane *lane)
{
    __atomic_store_n(lane->open, 1, __ATOMIC_RELEASE);
}

static inline void lane_free(void *argument)
{
    struct lane *lane = argument;
    lane_go_on(lane);
    cuda_driver()->cuStreamDestroy(lane->stream);
    cuda_driver()->cuMemFreeHost(lane->pinned);
    gpu_leave();
}

static inline struct lane *lane_new(void)
{
    struct lane *lane = scoped_alloc(sizeof(*lane));
    gpu_enter();
    CUDA(cuStreamCreate(&lane->stream, CU_STREAM_NON_BLOCKING));
    CUDA(cuMemHostAlloc((void **)&lane->pinned, LANE_BYTES, CU_MEMHOSTALLOC_DEVICEMAP));
    lane->open = (uint32_t *)lane_take(lane, sizeof(uint32_t));
    return cleanup_add(lane_free, lane);
}

/* Earlier work that lasts until lane_go_on. */
static inline void lane_stall(struct lane *lane)
{
    *lane->open = 0;
    CUDA(cuStreamWaitValue32(lane->stream, (uintptr_t)lane->open, 1, CU_STREAM_WAIT_VALUE_EQ));
}

static inline void lane_write(struct lane *lane, void *gpu, const void *bytes, size_t size)
{
    void *copy = memcpy(lane_take(lane, size), bytes, size);
    CUDA(cuMemcpyAsync((uintptr_t)gpu, (uintptr_t)copy, size, lane->stream));
}

static inline void lane_fill(struct lane *lane, void *gpu, size_t size, uint64_t seed)
{
    uint8_t *bytes = lane_take(lane, size);
    pattern_fill(bytes, size, seed, 0);
    CUDA(cuMemcpyAsync((uintptr_t)gpu, (uintptr_t)bytes, size, lane->stream));
}

/* Returns where the bytes will be that the stream sees at this point. */
static inline void *lane_look(struct lane *lane, const void *gpu, size_t size)
{
    uint8_t *bytes = lane_take(lane, size);
    CUDA(cuMemcpyAsync((uintptr_t)bytes, (uintptr_t)gpu, size, lane->stream));
    return bytes;
}

static inline bool lane_is_held(const struct lane *lane)
{
    return cuda_driver()->cuStreamQuery(lane->stream) == CUDA_ERROR_NOT_READY;
}

/* It makes no call of the library, whose own thread has to do the work. */
static inline void lane_finish(const struct lane *lane)
{
    wait_until(!lane_is_held(lane));
    CUDA(cuStreamSynchronize(lane->stream));
}

static inline void expect_pattern(const void *bytes, size_t size, uint64_t seed, uint64_t position)
{
    size_t matched = pattern_match(bytes, size, seed, position);
    if (matched < size)
        fail_because("byte %zu of %zu is not from seed %u", matched, size, (unsigned)seed);
}

static inline CUgraphExec lane_end_capture(const struct lane *lane)
{
    CUgraph graph;
    CUgraphExec instance;
    CUDA(cuStreamEndCapture(lane->stream, &graph));
    CUDA(cuGraphInstantiateWithFlags(&instance, graph, 0));
    CUDA(cuGraphDestroy(graph));
    return instance;
}

static inline gpurdma_request wait_for_ever(struct lane *lane, const struct buffer *words,
                                            gpurdma_region *sender)
{
    gpurdma_request request;
    must(gpurdma_wait_signal(words->region, 0, 1, sender, ON(lane), &request));
    must_fail(EINPROGRESS, gpurdma_wait(words->client, request, 20));
    require(lane_is_held(lane));
    return request;
}

static inline void expect_let_go(struct lane *lane, gpurdma_client *client, gpurdma_request request,
                                 int error)
{
    lane_finish(lane);
    must_fail(error, gpurdma_wait(client, request, 0));
}

/* Takes the one failure that must be in the default queue by now. */
static inline struct gpurdma_completion only_failure(gpurdma_client *client, int error)
{
    struct gpurdma_completion found[2] = {{.size = sizeof(*found)}};
    require(gpurdma_queue_poll(gpurdma_default_queue(client), found, 2, 0) == 1);
    must_fail(error, found->status);
    return *found;
}

static inline void expect_no_failure(gpurdma_client *client)
{
    struct gpurdma_completion found = {.size = sizeof(found)};
    if (gpurdma_queue_poll(gpurdma_default_queue(client), &found, 1, 0))
        fail_because("a request failed: %s", found.cause);
}

#endif
