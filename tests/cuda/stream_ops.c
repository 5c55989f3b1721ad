/* Stream work other than copies: host functions, and writing or awaiting a word. */
#include "tests/cuda/memory.h"
#include "tests/cuda/stream.h"

#define LONGEST_POLL_US 1000

struct host_work {
    struct work work;
    CUhostFn function;
    void *argument;
};

struct word_work {
    struct work work;
    struct operand word;
    uint64_t value;
    unsigned condition;
};

static void run_host_function(struct work *work)
{
    struct host_work *host = (struct host_work *)work;
    pthread_mutex_unlock(&process.lock);
    in_host_function = true;
    host->function(host->argument);
    in_host_function = false;
    pthread_mutex_lock(&process.lock);
}

CUresult cuLaunchHostFunc(CUstream hStream, CUhostFn fn, void *userData)
{
    ENTER(NEED_CONTEXT);
    TRY(stream_resolve(&hStream));
    if (!fn)
        return CUDA_ERROR_INVALID_VALUE;
    struct host_work *host = allocate(sizeof *host);
    *host = (struct host_work){{.run = run_host_function}, fn, userData};
    stream_submit(hStream, &host->work);
    return CUDA_SUCCESS;
}

static void run_write(struct work *work)
{
    struct word_work *write = (struct word_work *)work;
    if (!operand_is_live(&write->word))
        return;
    if (write->word.size == sizeof(uint32_t))
        __atomic_store_n((uint32_t *)write->word.view, (uint32_t)write->value, __ATOMIC_RELEASE);
    else
        __atomic_store_n((uint64_t *)write->word.view, write->value, __ATOMIC_RELEASE);
}

static bool is_satisfied(const struct word_work *wait)
{
    bool narrow = wait->word.size == sizeof(uint32_t);
    uint64_t word = narrow ? __atomic_load_n((uint32_t *)wait->word.view, __ATOMIC_ACQUIRE)
                           : __atomic_load_n((uint64_t *)wait->word.view, __ATOMIC_ACQUIRE);
    switch (wait->condition) {
    case CU_STREAM_WAIT_VALUE_GEQ: /* cyclic */
        return narrow ? (int32_t)(word - wait->value) >= 0 : (int64_t)(word - wait->value) >= 0;
    case CU_STREAM_WAIT_VALUE_EQ:
        return word == wait->value;
    case CU_STREAM_WAIT_VALUE_AND:
        return word & wait->value;
    default:
        return (word | wait->value) != (narrow ? UINT32_MAX : UINT64_MAX);
    }
}

static void run_await(struct work *work)
{
    struct word_work *wait = (struct word_work *)work;
    for (uint64_t poll_us = 20; !process.fault && operand_is_live(&wait->word) && !is_satisfied(wait);) {
        pause_unlocked(poll_us);
        if (poll_us < LONGEST_POLL_US)
            poll_us += poll_us / 4;
    }
}

static bool is_reachable(CUcontext context, const struct range *range)
{
    if (range->kind == RANGE_VMM)
        return range->access[context->gpu];
    if (range->kind == RANGE_DEVICE)
        return range->context == context || context->peers & 1U << range->gpu;
    return range->kind != RANGE_MANAGED;
}

static CUresult submit_word(CUstream stream, CUdeviceptr address, size_t size, struct word_work work)
{
    TRY(stream_resolve(&stream));
    if (size == sizeof(uint64_t) && !attribute_of(CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS))
        return CUDA_ERROR_NOT_SUPPORTED;
    TRY(operand_resolve(stream->context, address, size, SIDE_DEVICE, work.work.run == run_write, &work.word));
    if (address % size || !is_reachable(stream->context, intervals_find(&ranges, address)))
        return CUDA_ERROR_INVALID_VALUE;
    struct word_work *queued = allocate(sizeof *queued);
    *queued = work;
    stream_submit(stream, &queued->work);
    return CUDA_SUCCESS;
}

static CUresult submit_write(CUstream stream, CUdeviceptr address, size_t size, uint64_t value,
                             unsigned flags)
{
    if (flags)
        return CUDA_ERROR_INVALID_VALUE;
    return submit_word(stream, address, size, (struct word_work){.work.run = run_write, .value = value});
}

static CUresult submit_await(CUstream stream, CUdeviceptr address, size_t size, uint64_t value,
                             unsigned flags)
{
    unsigned condition = flags & ~CU_STREAM_WAIT_VALUE_FLUSH;
    if (condition > CU_STREAM_WAIT_VALUE_NOR)
        return CUDA_ERROR_INVALID_VALUE;
    if ((flags != condition && !attribute_of(CU_DEVICE_ATTRIBUTE_CAN_FLUSH_REMOTE_WRITES)) ||
        (condition == CU_STREAM_WAIT_VALUE_NOR &&
         !attribute_of(CU_DEVICE_ATTRIBUTE_CAN_USE_STREAM_WAIT_VALUE_NOR)))
        return CUDA_ERROR_NOT_SUPPORTED;
    return submit_word(stream, address, size,
                       (struct word_work){.work.run = run_await, .value = value, .condition = condition});
}

CUresult cuStreamWriteValue32(CUstream stream, CUdeviceptr addr, cuuint32_t value, unsigned flags)
{
    ENTER(NEED_CONTEXT);
    return submit_write(stream, addr, sizeof value, value, flags);
}

CUresult cuStreamWriteValue64(CUstream stream, CUdeviceptr addr, cuuint64_t value, unsigned flags)
{
    ENTER(NEED_CONTEXT);
    return submit_write(stream, addr, sizeof value, value, flags);
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr addr, cuuint32_t value, unsigned flags)
{
    ENTER(NEED_CONTEXT);
    return submit_await(stream, addr, sizeof value, value, flags);
}

CUresult cuStreamWaitValue64(CUstream stream, CUdeviceptr addr, cuuint64_t value, unsigned flags)
{
    ENTER(NEED_CONTEXT);
    return submit_await(stream, addr, sizeof value, value, flags);
}
