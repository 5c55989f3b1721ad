/* The queue of work.h, and its scratch. */
#include <errno.h>
#include <stdlib.h>

#include "gpu-agent/kernels/image.h"
#include "gpu-agent/work_queue.h"

#define BLOCKS_PER_MULTIPROCESSOR 16U
#define MARK_INTERVAL (GPU_WORK_DEPTH / 4) /* so that room comes back without the caller's marks */
#define FAULT_CHECK_INTERVAL MILLISECOND

int work_fail(const struct gpu_work *work, struct failure *failure, const char *what, CUresult result)
{
    bool lacks_memory = result == CUDA_ERROR_OUT_OF_MEMORY;
    return failure_set(failure, lacks_memory ? CAUSE_NO_MEMORY : CAUSE_GPU_FAILED,
                       "cannot %s on GPU %d (%s); %s", what, work->home->ordinal, cuda_error_name(result),
                       lacks_memory
                           ? "check its free memory with nvidia-smi"
                           : "check the buffers' sizes, and look for an earlier CUDA error in this program");
}

/* Each kernel is loaded now, since loading one at its first launch may wait for the whole context. */
static CUresult load_kernels(struct gpu_work *work)
{
#define KERNEL_NAME(name, data, sum) #name,
    static const char *const names[] = {REDUCE_KERNELS(KERNEL_NAME)};
    const struct cuda_driver *cuda = work->home->cuda;
    if (!reduce_kernels_image || !cuda->cuModuleLoadData || !cuda->cuModuleGetFunction ||
        !cuda->cuLaunchKernel || !cuda->cuModuleUnload)
        return CUDA_ERROR_NOT_SUPPORTED;
    CUresult result = cuda->cuModuleLoadData(&work->module, reduce_kernels_image);
    for (size_t i = 0; i < ARRAY_SIZE(names) && !result; i++)
        result = cuda->cuModuleGetFunction(&work->kernels[i], work->module, names[i]);
    return result;
}

static CUresult set_up(struct gpu_work *work)
{
    const struct cuda_driver *cuda = work->home->cuda;
    int multiprocessors = 0, least, greatest = 0;
    CUresult result = cuda->cuDeviceGetAttribute(&multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                                                 work->home->device);
    work->blocks_max = MAX(multiprocessors, 1) * BLOCKS_PER_MULTIPROCESSOR;
    if (!result)
        result = cuda->cuCtxGetStreamPriorityRange(&least, &greatest); /* other ranks wait for this work */
    if (!result)
        result = cuda->cuStreamCreateWithPriority(&work->home->stream, CU_STREAM_NON_BLOCKING, greatest);
    if (!result)
        result = cuda->cuMemHostAlloc((void **)&work->word, sizeof(*work->word), CU_MEMHOSTALLOC_DEVICEMAP);
    if (result)
        return result;
    *work->word = 0;
    result = cuda->cuMemHostGetDevicePointer(&work->word_on_gpu, work->word, 0);
    if (!result)
        work->no_kernels = load_kernels(work);
    return result;
}

int gpu_work_new(const struct gpu_pointer *pointer, struct gpu_work **work, struct failure *failure)
{
    struct gpu_work *made = calloc(1, sizeof(*made));
    if (!made)
        return failure_set(failure, CAUSE_NO_MEMORY, "%s", cause_text(CAUSE_NO_MEMORY));
    int error = memory_begin(pointer->device, pointer->context, &made->home, failure);
    if (error) {
        free(made);
        return error;
    }
    CUresult result = set_up(made);
    memory_leave(made->home);
    if (result) {
        error = work_fail(made, failure, "set up a stream", result);
        gpu_work_free(made);
        return error;
    }
    *work = made;
    return 0;
}

void gpu_work_free(struct gpu_work *work)
{
    if (!work)
        return;
    const struct cuda_driver *cuda = work->home->cuda;
    if (memory_enter_to_release(work->home)) {
        if (work->home->stream)
            cuda->cuStreamSynchronize(work->home->stream);
        if (work->module)
            cuda->cuModuleUnload(work->module);
        if (work->word)
            cuda->cuMemFreeHost(work->word);
        memory_leave(work->home);
    }
    gpu_memory_free(work->home);
    free(work);
}

int gpu_work_check_kernels(const struct gpu_work *work, struct failure *failure)
{
    if (!work->no_kernels)
        return 0;
    if (!reduce_kernels_image)
        return failure_set(failure, CAUSE_NO_PATH, "this libgpurdma has no kernels; build it with nvcc");
    return failure_set(
        failure, CAUSE_NO_PATH,
        "the kernels do not load on GPU %d (%s); use a driver that is as new as the CUDA Toolkit of "
        "the build, or build with NVCCFLAGS for this GPU",
        work->home->ordinal, cuda_error_name(work->no_kernels));
}

/* Memory without a context of its own is within reach of every context on its device. */
bool gpu_work_serves(const struct gpu_work *work, const struct gpu_pointer *pointer)
{
    return pointer->on_gpu && (pointer->context ? pointer->context == work->home->context
                                                : pointer->device == work->home->ordinal);
}

static uint64_t read_word(struct gpu_work *work)
{
    work->reached += __atomic_load_n(work->word, __ATOMIC_ACQUIRE) - (uint32_t)work->reached;
    return work->reached;
}

/* After an error only a wait tells that the work has stopped. It ends at once if the GPU has faulted. */
static CUresult settle(const struct gpu_work *work)
{
    return IN_CONTEXT(work, work->home->cuda->cuStreamSynchronize(work->home->stream));
}

static int fail_queue(const struct gpu_work *work, struct failure *failure, const char *what, CUresult result)
{
    settle(work);
    return work_fail(work, failure, what, result);
}

/* A stream that has faulted writes no more marks, so it is asked now and then. */
static CUresult look_for_fault(struct gpu_work *work)
{
    uint64_t now = clock_now();
    if (!work->fault && now - work->checked_at >= FAULT_CHECK_INTERVAL) {
        CUresult result = IN_CONTEXT(work, work->home->cuda->cuStreamQuery(work->home->stream));
        work->checked_at = now;
        if (result && result != CUDA_ERROR_NOT_READY)
            work->fault = settle(work);
    }
    return work->fault;
}

/* After a fault there is room, so that the caller goes on and learns of it. */
unsigned gpu_work_room(struct gpu_work *work)
{
    uint64_t pending = work->queued - read_word(work);
    return pending > GPU_WORK_DEPTH / 2 && look_for_fault(work) ? GPU_WORK_DEPTH : GPU_WORK_DEPTH - pending;
}

static CUresult queue_mark(struct gpu_work *work)
{
    CUresult result = work->home->cuda->cuStreamWriteValue32(work->home->stream, work->word_on_gpu,
                                                             (uint32_t)work->queued, 0);
    if (!result)
        work->marked = work->queued;
    return result;
}

static CUresult count_queued(struct gpu_work *work, CUresult result)
{
    if (result)
        return result;
    return ++work->queued - work->marked >= MARK_INTERVAL ? queue_mark(work) : CUDA_SUCCESS;
}

static bool is_aligned_after(const struct reduction *reduction, uint64_t head)
{
    uint64_t skips[] = {head * reduce_type_bytes(reduction->type),
                        head * reduce_partial_bytes(reduction->type, reduction->op)};
    uint64_t bits = 0;
    for (unsigned i = 0; i < reduction->input_count; i++)
        bits |= (uintptr_t)reduction->inputs[i] + skips[reduction->partial_inputs >> i & 1];
    for (unsigned i = 0; i < reduction->output_count; i++)
        bits |= (uintptr_t)reduction->outputs[i] + skips[reduction->partial_outputs >> i & 1];
    return bits % REDUCE_VECTOR_BYTES == 0;
}

static CUresult launch_reduction(struct gpu_work *work, const struct reduction *reduction)
{
    struct reduce_launch launch = {.reduction = *reduction};
    unsigned type = reduction->type, lanes = REDUCE_VECTOR_BYTES / reduce_type_bytes(type);
    if (!reduce_partials_differ(type, reduction->op))
        launch.reduction.partial_inputs = launch.reduction.partial_outputs = 0;
    while (launch.head < lanes && !is_aligned_after(reduction, launch.head))
        launch.head++;
    if (launch.head < MIN(lanes, reduction->count))
        launch.vectors = (reduction->count - launch.head) / lanes;
    uint64_t threads = MAX(launch.vectors, reduction->count - launch.vectors * lanes);
    bool is_wide = reduction->op == REDUCE_AVERAGE && type >= REDUCE_INT8;
    return work->home->cuda->cuLaunchKernel(
        work->kernels[is_wide ? KERNEL_average_int8 + type - REDUCE_INT8 : type],
        MIN(howmany(threads, REDUCE_THREADS), work->blocks_max), 1, 1, REDUCE_THREADS, 1, 1, 0,
        work->home->stream, (void *[]){&launch}, NULL);
}

int gpu_work_reduce(struct gpu_work *work, const struct reduction *reduction, struct failure *failure)
{
    if (work->no_kernels)
        return gpu_work_check_kernels(work, failure);
    if (!reduction->count)
        return 0;
    if (!gpu_work_room(work))
        return -EAGAIN;
    CUresult result = work->fault ?: IN_CONTEXT(work, count_queued(work, launch_reduction(work, reduction)));
    return result ? fail_queue(work, failure, "launch a reduction", result) : 0;
}

int gpu_work_copy(struct gpu_work *work, void *dst, const void *src, size_t size, struct failure *failure)
{
    const struct gpu_memory *home = work->home;
    if (!size)
        return 0;
    if (!gpu_work_room(work))
        return -EAGAIN;
    CUresult result =
        work->fault
            ?: IN_CONTEXT(work, count_queued(work, home->cuda->cuMemcpyAsync((uintptr_t)dst, (uintptr_t)src,
                                                                             size, home->stream)));
    return result ? fail_queue(work, failure, "start a copy", result) : 0;
}

int gpu_work_mark(struct gpu_work *work, uint64_t *mark, struct failure *failure)
{
    CUresult result = work->marked == work->queued ? CUDA_SUCCESS : IN_CONTEXT(work, queue_mark(work));
    if (result)
        return fail_queue(work, failure, "mark a stream", result);
    *mark = work->marked;
    return 0;
}

int gpu_work_reached(struct gpu_work *work, uint64_t mark, struct failure *failure)
{
    if (read_word(work) >= mark)
        return 1;
    return look_for_fault(work) ? work_fail(work, failure, "finish the work", work->fault) : 0;
}

int gpu_work_alloc(struct gpu_work *work, size_t size, void **scratch, struct failure *failure)
{
    CUdeviceptr address = 0;
    CUresult result =
        size > PTRDIFF_MAX
            ? CUDA_ERROR_OUT_OF_MEMORY
            : IN_CONTEXT(work, work->home->cuda->cuMemAlloc(&address, roundup(size, MEMORY_BLOCK_BYTES)));
    if (result)
        return work_fail(work, failure, "allocate scratch memory", result);
    *scratch = (void *)address;
    return 0;
}

void gpu_work_free_scratch(struct gpu_work *work, void *scratch)
{
    if (scratch)
        IN_CONTEXT(work, work->home->cuda->cuMemFree((uintptr_t)scratch));
}

static CUresult pin(const struct cuda_driver *cuda, void *host, size_t size, CUdeviceptr *address)
{
    CUresult result =
        cuda->cuMemHostRegister(host, size, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
    if (result)
        return result;
    result = cuda->cuMemHostGetDevicePointer(address, host, 0);
    if (result)
        cuda->cuMemHostUnregister(host);
    return result;
}

int gpu_work_pin(struct gpu_work *work, void *host, size_t size, void **device_address,
                 struct failure *failure)
{
    CUdeviceptr address = 0;
    CUresult result = IN_CONTEXT(work, pin(work->home->cuda, host, size, &address));
    if (result)
        return work_fail(work, failure, "pin host memory for use", result);
    *device_address = (void *)address;
    return 0;
}

void gpu_work_unpin(struct gpu_work *work, void *host)
{
    IN_CONTEXT(work, work->home->cuda->cuMemHostUnregister(host));
}
