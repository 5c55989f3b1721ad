/* Primary contexts, and each thread's stack of them. */
#include "tests/cuda/memory.h"
#include "tests/cuda/stream.h"

#include <fcntl.h>

static __thread CUcontext stack[32];
static __thread size_t depth;

CUcontext current_context(void)
{
    return depth ? stack[depth - 1] : NULL;
}

static bool context_is_valid(CUcontext context)
{
    for (CUdevice device = 0; device < process.devices; device++)
        if (context == &process.contexts[process.gpu_of[device]])
            return true;
    return false;
}

static CUresult primary_context(CUdevice device, CUcontext *context)
{
    if (!device_is_valid(device))
        return CUDA_ERROR_INVALID_DEVICE;
    *context = &process.contexts[process.gpu_of[device]];
    return CUDA_SUCCESS;
}

/* In exclusive mode a GPU belongs to whoever has locked its byte of the file. */
static bool lock_gpu(int gpu, short type)
{
    static int fd = -1;
    if (!settings()->exclusive)
        return true;
    if (fd < 0)
        fd = open(settings()->exclusive, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (fd < 0)
        die("cannot open the file named by CUDA_DOUBLE_EXCLUSIVE");
    return fcntl(fd, F_SETLK, &(struct flock){.l_type = type, .l_start = gpu, .l_len = 1}) == 0;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *pctx, CUdevice dev)
{
    ENTER(NEED_NO_FAULT);
    CUcontext context;
    TRY(primary_context(dev, &context));
    if (!lock_gpu(context->gpu, F_WRLCK))
        return CUDA_ERROR_DEVICE_UNAVAILABLE;
    context->retains++;
    *pctx = context;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice dev)
{
    ENTER(NEED_INIT);
    CUcontext context;
    TRY(primary_context(dev, &context));
    if (context->retains == 1)
        context_drain(context);
    if (!context->retains)
        return CUDA_ERROR_INVALID_CONTEXT;
    if (--context->retains)
        return CUDA_SUCCESS;
    context_destroy_streams(context);
    context_free_memory(context);
    context->generation++;
    context->peers = context->objects = 0;
    lock_gpu(context->gpu, F_UNLCK);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice dev, unsigned *flags, int *active)
{
    ENTER(NEED_INIT);
    CUcontext context;
    TRY(primary_context(dev, &context));
    *flags = context->flags;
    *active = context->retains > 0;
    return CUDA_SUCCESS;
}

static CUresult set_flags(CUcontext context, unsigned flags)
{
    if (flags & ~CU_CTX_FLAGS_MASK || (flags & CONTEXT_SYNC_MEMOPS && settings()->version < 12010))
        return CUDA_ERROR_INVALID_VALUE;
    context->flags = flags;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxSetFlags(CUdevice dev, unsigned flags)
{
    ENTER(NEED_INIT);
    CUcontext context;
    TRY(primary_context(dev, &context));
    return set_flags(context, flags);
}

#if CUDA_VERSION >= 12010
CUresult cuCtxSetFlags(unsigned flags)
{
    ENTER(NEED_CONTEXT);
    return set_flags(current_context(), flags);
}
#endif

CUresult cuCtxGetFlags(unsigned *flags)
{
    ENTER(NEED_CONTEXT);
    *flags = current_context()->flags;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext ctx)
{
    ENTER(NEED_INIT);
    if (!context_is_valid(ctx))
        return CUDA_ERROR_INVALID_CONTEXT;
    if (depth == ARRAY_SIZE(stack)) {
        violation("%zu contexts pushed and not popped", depth);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    stack[depth++] = ctx;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *pctx)
{
    ENTER(NEED_INIT);
    if (!depth)
        return CUDA_ERROR_INVALID_CONTEXT;
    depth--;
    if (pctx)
        *pctx = stack[depth];
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext ctx)
{
    ENTER(NEED_INIT);
    if (ctx && !context_is_valid(ctx))
        return CUDA_ERROR_INVALID_CONTEXT;
    if (depth)
        depth--;
    if (ctx)
        stack[depth++] = ctx;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *pctx)
{
    ENTER(NEED_INIT);
    *pctx = current_context();
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device)
{
    ENTER(NEED_CONTEXT);
    *device = ordinal_of(current_context()->gpu);
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void)
{
    ENTER(NEED_CONTEXT);
    context_drain(current_context());
    return process.fault ?: call.late;
}

CUresult cuCtxEnablePeerAccess(CUcontext peerContext, unsigned Flags)
{
    ENTER(NEED_CONTEXT);
    CUcontext context = current_context();
    if (Flags)
        return CUDA_ERROR_INVALID_VALUE;
    if (!context_is_valid(peerContext) || !peerContext->retains)
        return CUDA_ERROR_INVALID_CONTEXT;
    if (peerContext == context || !settings()->peer)
        return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    if (context->peers & 1U << peerContext->gpu)
        return CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
    context->peers |= 1U << peerContext->gpu;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int *leastPriority, int *greatestPriority)
{
    ENTER(NEED_CONTEXT);
    if (leastPriority)
        *leastPriority = 0;
    if (greatestPriority)
        *greatestPriority = -5;
    return CUDA_SUCCESS;
}

CUresult cuFlushGPUDirectRDMAWrites(CUflushGPUDirectRDMAWritesTarget target,
                                    CUflushGPUDirectRDMAWritesScope scope)
{
    ENTER(NEED_CONTEXT);
    if (target != CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX ||
        (scope != CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER &&
         scope != CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_ALL_DEVICES))
        return CUDA_ERROR_INVALID_VALUE;
    int options = attribute_of(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS);
    return options & CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}
