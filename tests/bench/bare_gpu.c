#include "tests/bench/bare_gpu.h"

#include <string.h>

#include "tests/support/check.h"
#include "tests/support/cleanup.h"
#include "tests/support/gpu_memory.h"

#ifdef HAVE_CUDA
#include "gpu-agent/driver.h"

bool gpu_is_double(void)
{
    char name[256];
    CUdevice device;
    must_cuda(cuda_driver()->cuDeviceGet(&device, 0));
    must_cuda(cuda_driver()->cuDeviceGetName(name, sizeof(name), device));
    return strcasestr(name, "double");
}

static void free_pinned(void *address)
{
    gpu_enter();
    must_cuda(cuda_driver()->cuMemFreeHost(address));
    gpu_leave();
}

static void free_on_device(void *address)
{
    gpu_enter();
    must_cuda(cuda_driver()->cuMemFree((CUdeviceptr)address));
    gpu_leave();
}

static struct buffer bare_twin(const struct buffer *buffer, uint64_t seed)
{
    struct buffer twin = {.kind = buffer->kind, .size = buffer->size};
    if (buffer->kind == MEMORY_GPU) {
        CUdeviceptr address;
        must_cuda(cuda_driver()->cuMemAlloc(&address, twin.size));
        twin.address = cleanup_add(free_on_device, (void *)address);
    } else {
        void *address;
        must_cuda(cuda_driver()->cuMemHostAlloc(&address, twin.size, 0));
        twin.address = cleanup_add(free_pinned, address);
    }
    buffer_fill(&twin, seed);
    return twin;
}

static void copy_many(struct stream *stream, const struct buffer *dst, const struct buffer *src,
                      CUstream queue, unsigned count)
{
    for (unsigned i = 0; i < count; i++) {
        unsigned slot = i % stream->work.window;
        CUdeviceptr to = (CUdeviceptr)dst->address + slot * stream->work.size;
        CUdeviceptr from = (CUdeviceptr)src->address + stream_next_source(stream, slot);
        must_cuda(cuda_driver()->cuMemcpyAsync(to, from, stream->work.size, queue));
    }
    must_cuda(cuda_driver()->cuStreamSynchronize(queue));
}

struct bare_copies *bare_copies_new(struct stream *stream)
{
    struct bare_copies *bare = scoped_alloc(sizeof(*bare));
    bare->stream = stream;
    gpu_enter();
    bare->src = bare_twin(stream->ends.src, SOURCE_SEED);
    bare->dst = bare_twin(stream->ends.dst, 0);
    gpu_leave();
    return bare;
}

double bare_copies_run(const struct bare_copies *bare)
{
    struct stream *stream = bare->stream;
    CUstream queue;
    gpu_enter();
    must_cuda(cuda_driver()->cuStreamCreate(&queue, CU_STREAM_NON_BLOCKING));
    copy_many(stream, &bare->dst, &bare->src, queue, stream->work.window);
    uint64_t began = clock_now();
    copy_many(stream, &bare->dst, &bare->src, queue, stream->work.count);
    uint64_t took = clock_now() - began;
    stream_check(stream, &bare->dst);
    must_cuda(cuda_driver()->cuStreamDestroy(queue));
    gpu_leave();
    return mib_per_second(stream->work.size * stream->work.count, took);
}

#else

bool gpu_is_double(void)
{
    return false;
}

struct bare_copies *bare_copies_new(struct stream *stream)
{
    (void)stream;
    fail_because("%s", gpu_problem());
}

double bare_copies_run(const struct bare_copies *bare)
{
    (void)bare;
    fail_because("%s", gpu_problem());
}

#endif
