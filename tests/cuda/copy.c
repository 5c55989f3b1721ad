/* Copies and memsets. All are stream work that reads its source when it runs. */
#include "tests/cuda/graph.h"
#include "tests/cuda/memory.h"

#include <stdlib.h>
#include <string.h>

/* How much of a synchronous copy from pageable memory may still be on its way when the call returns. */
#define STAGED_TAIL ((size_t)64 << 10)

struct end {
    uint64_t address;
    enum side side;
    size_t pitch;
};

struct copy {
    struct work work;
    struct operand dst, src;
    size_t width, height, dst_pitch, src_pitch;
    bool fills;
    unsigned char value;
    char staged[];
};

static bool may_use_sms(const struct copy *copy)
{
    return copy->fills || copy->height > 1 || (copy->dst.gpu >= 0 && copy->dst.gpu == copy->src.gpu);
}

static void move_bytes(const struct copy *copy)
{
    pthread_rwlock_rdlock(&views_in_use);
    pthread_mutex_unlock(&process.lock);
    if (copy->fills)
        memset(copy->dst.view, copy->value, copy->width);
    else
        for (size_t row = 0; row < copy->height; row++)
            memmove(copy->dst.view + row * copy->dst_pitch, copy->src.view + row * copy->src_pitch,
                    copy->width);
    pthread_rwlock_unlock(&views_in_use);
    pthread_mutex_lock(&process.lock);
}

static void trace_copy(const struct copy *copy, const char *moment)
{
    const char *from = copy->src.gpu < 0 ? "Hto" : "Dto";
    trace("%s %s%s %zu", moment, copy->fills ? "set" : from, copy->dst.gpu < 0 ? "H" : "D",
          copy->width * copy->height);
}

static void run_copy(struct work *work)
{
    struct copy *copy = (struct copy *)work;
    trace_copy(copy, "begin");
    pause_unlocked((uint64_t)(settings()->copy_delay_us + (may_use_sms(copy) ? settings()->sm_delay_us : 0)));
    if (should_fault())
        process.fault = CUDA_ERROR_ILLEGAL_ADDRESS;
    else if (operand_is_live(&copy->dst) && operand_is_live(&copy->src))
        move_bytes(copy);
    trace_copy(copy, "end");
}

static CUresult resolve_end(CUstream stream, struct end end, const struct copy *copy, bool write,
                            struct operand *operand)
{
    size_t size;
    if (copy->height > 1 &&
        (end.pitch < copy->width || end.pitch > (size_t)attribute_of(CU_DEVICE_ATTRIBUTE_MAX_PITCH)))
        return CUDA_ERROR_INVALID_VALUE;
    if (__builtin_mul_overflow(copy->height - 1, end.pitch, &size) ||
        __builtin_add_overflow(size, copy->width, &size))
        return CUDA_ERROR_INVALID_VALUE;
    return operand_resolve(stream->context, end.address, size, end.side, write, operand);
}

static CUresult prepare(CUstream stream, struct end dst, struct end src, size_t width, size_t height,
                        struct copy *copy)
{
    *copy = (struct copy){.width = width, .height = height, .dst_pitch = dst.pitch, .src_pitch = src.pitch};
    TRY(resolve_end(stream, dst, copy, true, &copy->dst));
    TRY(resolve_end(stream, src, copy, false, &copy->src));
    if (height == 1 && copy->dst.view < copy->src.view + width && copy->src.view < copy->dst.view + width)
        violation("a copy of %zu bytes overlaps itself", width);
    return CUDA_SUCCESS;
}

/* With stage, the source is read now. */
static struct point submit(CUstream stream, const struct copy *copy, bool stage)
{
    struct copy *queued = allocate(sizeof *queued + (stage ? copy->width : 0));
    *queued = *copy;
    queued->work.run = run_copy;
    if (stage)
        queued->src.view = memcpy(queued->staged, copy->src.view, copy->width);
    return stream_submit(stream, &queued->work);
}

static bool is_pageable(const struct copy *copy)
{
    return !copy->dst.identity || (!copy->fills && !copy->src.identity);
}

static CUresult start(CUstream stream, const struct copy *copy)
{
    if (!is_pageable(copy)) {
        submit(stream, copy, false);
        return CUDA_SUCCESS;
    }
    TRY(capture_forbids(stream));
    if (!turn_has_failed()) /* else it may be the way round a pinning that was refused */
        violation("an asynchronous copy of %zu bytes names pageable memory, so it blocks",
                  copy->width * copy->height);
    return point_wait(submit(stream, copy, false));
}

static CUresult finish_but_for_the_tail(CUstream stream, struct copy *copy)
{
    size_t tail = copy->width < STAGED_TAIL ? copy->width : STAGED_TAIL;
    size_t head = copy->width - tail;
    copy->width = head;
    TRY(point_wait(head ? submit(stream, copy, false) : stream_submit_wait(stream, (struct point){0})));
    copy->dst.view += head;
    copy->src.view += head;
    copy->width = tail;
    submit(stream, copy, true);
    return CUDA_SUCCESS;
}

/* "Synchronous" work on device memory returns early, unless SYNC_MEMOPS is set or the source is pinned. */
static CUresult perform(CUstream stream, struct copy *copy)
{
    bool waits = copy->dst.gpu < 0 || copy->dst.sync_memops || copy->src.sync_memops ||
                 stream->context->flags & CONTEXT_SYNC_MEMOPS;
    if (!waits && (copy->fills || copy->src.gpu >= 0))
        return start(stream, copy);
    if (!waits && !copy->src.identity && copy->height == 1)
        return finish_but_for_the_tail(stream, copy);
    return point_wait(submit(stream, copy, false));
}

enum manner { SYNCHRONOUS, ASYNCHRONOUS };

static CUresult copy_rows(struct end dst, struct end src, size_t width, size_t height, CUstream stream,
                          enum manner manner)
{
    TRY(stream_resolve(&stream));
    if (!width || !height)
        return CUDA_SUCCESS;
    struct copy copy;
    TRY(prepare(stream, dst, src, width, height, &copy));
    return manner == ASYNCHRONOUS ? start(stream, &copy) : perform(stream, &copy);
}

static struct end on_host(const void *address)
{
    return (struct end){.address = (uintptr_t)address, .side = SIDE_HOST};
}

static struct end on_device(CUdeviceptr address)
{
    return (struct end){.address = address, .side = SIDE_DEVICE};
}

static struct end anywhere(CUdeviceptr address)
{
    return (struct end){.address = address, .side = SIDE_ANY};
}

CUresult cuMemcpy(CUdeviceptr dst, CUdeviceptr src, size_t ByteCount)
{
    ENTER(NEED_CONTEXT);
    return copy_rows(anywhere(dst), anywhere(src), ByteCount, 1, NULL, SYNCHRONOUS);
}

CUresult cuMemcpyAsync(CUdeviceptr dst, CUdeviceptr src, size_t ByteCount, CUstream hStream)
{
    ENTER(NEED_CONTEXT);
    return copy_rows(anywhere(dst), anywhere(src), ByteCount, 1, hStream, ASYNCHRONOUS);
}

CUresult cuMemcpyHtoD(CUdeviceptr dstDevice, const void *srcHost, size_t ByteCount)
{
    ENTER(NEED_CONTEXT);
    return copy_rows(on_device(dstDevice), on_host(srcHost), ByteCount, 1, NULL, SYNCHRONOUS);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr dstDevice, const void *srcHost, size_t ByteCount, CUstream hStream)
{
    ENTER(NEED_CONTEXT);
    return copy_rows(on_device(dstDevice), on_host(srcHost), ByteCount, 1, hStream, ASYNCHRONOUS);
}

CUresult cuMemcpyDtoH(void *dstHost, CUdeviceptr srcDevice, size_t ByteCount)
{
    ENTER(NEED_CONTEXT);
    return copy_rows(on_host(dstHost), on_device(srcDevice), ByteCount, 1, NULL, SYNCHRONOUS);
}

CUresult cuMemcpyDtoHAsync(void *dstHost, CUdeviceptr srcDevice, size_t ByteCount, CUstream hStream)
{
    ENTER(NEED_CONTEXT);
    return copy_rows(on_host(dstHost), on_device(srcDevice), ByteCount, 1, hStream, ASYNCHRONOUS);
}

CUresult cuMemcpyDtoD(CUdeviceptr dstDevice, CUdeviceptr srcDevice, size_t ByteCount)
{
    ENTER(NEED_CONTEXT);
    return copy_rows(on_device(dstDevice), on_device(srcDevice), ByteCount, 1, NULL, SYNCHRONOUS);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr dstDevice, CUdeviceptr srcDevice, size_t ByteCount, CUstream hStream)
{
    ENTER(NEED_CONTEXT);
    return copy_rows(on_device(dstDevice), on_device(srcDevice), ByteCount, 1, hStream, ASYNCHRONOUS);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr dstDevice, CUcontext dstContext, CUdeviceptr srcDevice,
                           CUcontext srcContext, size_t ByteCount, CUstream hStream)
{
    ENTER(NEED_CONTEXT);
    const struct range *dst = intervals_find(&ranges, dstDevice), *src = intervals_find(&ranges, srcDevice);
    if (!dstContext || !srcContext)
        return CUDA_ERROR_INVALID_CONTEXT;
    if (!dst || !src || dst->gpu != dstContext->gpu || src->gpu != srcContext->gpu)
        return CUDA_ERROR_INVALID_VALUE;
    return copy_rows(on_device(dstDevice), on_device(srcDevice), ByteCount, 1, hStream, ASYNCHRONOUS);
}

static struct end corner(CUmemorytype type, const void *host, CUdeviceptr device, size_t x, size_t y,
                         size_t pitch)
{
    struct end end = type == CU_MEMORYTYPE_HOST ? on_host(host) : on_device(device);
    if (type == CU_MEMORYTYPE_UNIFIED)
        end = anywhere(device);
    end.address += y * pitch + x;
    end.pitch = pitch;
    return end;
}

static bool is_linear(CUmemorytype type)
{
    return type == CU_MEMORYTYPE_HOST || type == CU_MEMORYTYPE_DEVICE || type == CU_MEMORYTYPE_UNIFIED;
}

static CUresult copy_2d(const CUDA_MEMCPY2D *c, CUstream stream, enum manner manner)
{
    if (!is_linear(c->dstMemoryType) || !is_linear(c->srcMemoryType))
        return CUDA_ERROR_INVALID_VALUE;
    struct end dst = corner(c->dstMemoryType, c->dstHost, c->dstDevice, c->dstXInBytes, c->dstY, c->dstPitch);
    struct end src = corner(c->srcMemoryType, c->srcHost, c->srcDevice, c->srcXInBytes, c->srcY, c->srcPitch);
    return copy_rows(dst, src, c->WidthInBytes, c->Height, stream, manner);
}

CUresult cuMemcpy2D(const CUDA_MEMCPY2D *pCopy)
{
    ENTER(NEED_CONTEXT);
    return copy_2d(pCopy, NULL, SYNCHRONOUS);
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D *pCopy, CUstream hStream)
{
    ENTER(NEED_CONTEXT);
    return copy_2d(pCopy, hStream, ASYNCHRONOUS);
}

static CUresult fill(CUdeviceptr address, unsigned char value, size_t size, CUstream stream,
                     enum manner manner)
{
    TRY(stream_resolve(&stream));
    if (!size)
        return CUDA_SUCCESS;
    struct copy copy = {.width = size, .height = 1, .fills = true, .value = value};
    TRY(resolve_end(stream, on_device(address), &copy, true, &copy.dst));
    return manner == ASYNCHRONOUS ? start(stream, &copy) : perform(stream, &copy);
}

CUresult cuMemsetD8(CUdeviceptr dstDevice, unsigned char uc, size_t N)
{
    ENTER(NEED_CONTEXT);
    return fill(dstDevice, uc, N, NULL, SYNCHRONOUS);
}

CUresult cuMemsetD8Async(CUdeviceptr dstDevice, unsigned char uc, size_t N, CUstream hStream)
{
    ENTER(NEED_CONTEXT);
    return fill(dstDevice, uc, N, hStream, ASYNCHRONOUS);
}

#if CUDA_VERSION >= 12080
static bool attributes_are_valid(const CUmemcpyAttributes *attributes, const size_t *firsts, size_t count,
                                 size_t copies)
{
    for (size_t i = 0; i < count; i++)
        if (attributes[i].srcAccessOrder == CU_MEMCPY_SRC_ACCESS_ORDER_INVALID || firsts[i] >= copies ||
            (i ? firsts[i] <= firsts[i - 1] : firsts[i] != 0))
            return false;
    return count > 0;
}

static CUresult start_shuffled(CUstream stream, struct copy *copies, size_t count)
{
    for (; count; count--) {
        struct copy *chosen = &copies[random_id() % count];
        TRY(start(stream, chosen));
        *chosen = copies[count - 1];
    }
    return CUDA_SUCCESS;
}

CUresult cuMemcpyBatchAsync_12080(CUdeviceptr *dsts, CUdeviceptr *srcs, size_t *sizes, size_t count,
                                  CUmemcpyAttributes *attrs, size_t *attrIdxs, size_t numAttrs,
                                  size_t *failIdx, CUstream hStream)
{
    ENTER(NEED_CONTEXT);
    size_t ignored;
    failIdx = failIdx ? failIdx : &ignored;
    *failIdx = SIZE_MAX;
    if (!hStream || hStream == CU_STREAM_LEGACY || !attributes_are_valid(attrs, attrIdxs, numAttrs, count))
        return CUDA_ERROR_INVALID_VALUE;
    TRY(stream_resolve(&hStream));
    TRY(capture_forbids(hStream));

    struct copy *copies = allocate(count * sizeof *copies);
    CUresult result = CUDA_SUCCESS;
    for (size_t i = 0; i < count && !result; i++)
        if ((result = sizes[i]
                          ? prepare(hStream, anywhere(dsts[i]), anywhere(srcs[i]), sizes[i], 1, &copies[i])
                          : CUDA_ERROR_INVALID_VALUE))
            *failIdx = i;
    if (!result)
        result = start_shuffled(hStream, copies, count);
    free(copies);
    for (size_t i = 0; i < numAttrs && !result; i++)
        if (attrs[i].srcAccessOrder == CU_MEMCPY_SRC_ACCESS_ORDER_DURING_API_CALL)
            return point_wait((struct point){hStream, hStream->submitted});
    return result;
}
#endif
