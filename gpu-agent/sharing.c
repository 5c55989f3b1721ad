/* The exports and imports of work.h: GPU memory that the ranks of a group open among themselves. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "gpu-agent/foreign.h"
#include "gpu-agent/work_queue.h"
#include "proto/shm.h"

struct gpu_import {
    struct gpu_work *work;
    struct gpu_export export;
    struct foreign opened; /* nothing, for this process's own memory */
};

/* A pid would mean another process in another container. */
static uint8_t this_process[sizeof((struct gpu_export){0}.process)];

static void name_this_process(void)
{
    random_fill(this_process, sizeof(this_process));
}

static const uint8_t *process_name(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, name_this_process);
    return this_process;
}

static CUresult describe(const struct gpu_memory *memory, const Ctl__GpuExport *offered,
                         struct gpu_export *export)
{
    CUdeviceptr base = memory->address - offered->offset;
    size_t size = 0;
    *export = (struct gpu_export){
        .base = base, .context = (uintptr_t)memory->context, .chunk_count = offered->n_chunks};
    memcpy(export->process, process_name(), sizeof(export->process));
    memcpy(export->uuid, offered->uuid.data, sizeof(export->uuid));
    for (size_t i = 0; i < offered->n_chunks; i++)
        size += export->chunk_sizes[i] = offered->chunks[i]->size;
    CUresult result = memory_enter(memory);
    if (result)
        return result;
    if (!offered->n_chunks) {
        memcpy(export->ipc_handle, offered->ipc_handle.data, sizeof(export->ipc_handle));
        result = memory->cuda->cuMemGetAddressRange(&base, &size, base);
    }
    export->size = size;
    if (!result)
        result =
            memory->cuda->cuPointerGetAttribute(&export->buffer_id, CU_POINTER_ATTRIBUTE_BUFFER_ID, base);
    memory_leave(memory);
    return result;
}

static int take_offer(const struct gpu_memory *memory, struct gpu_offer *offer, struct gpu_export *export,
                      int *fds, struct failure *failure)
{
    struct gpu_export made;
    if (!offer->export)
        return failure_set(failure, CAUSE_NO_PATH, "%s", offer->why);
    size_t chunks = offer->export->n_chunks;
    if (chunks > (fds ? GPU_EXPORT_CHUNKS_MAX : 0))
        return failure_set(failure, CAUSE_NO_PATH,
                           "VMM memory in %zu chunks cannot be passed to another rank; use cudaMalloc",
                           chunks);
    CUresult result = describe(memory, offer->export, &made);
    if (result)
        return failure_set(
            failure, CAUSE_GPU_FAILED,
            "CUDA cannot describe the memory (%s); look for an earlier CUDA error in this program",
            cuda_error_name(result));
    for (size_t i = 0; i < chunks; i++)
        fds[i] = offer->chunk_fds[i];
    offer->export->n_chunks = 0; /* the descriptors are the caller's now */
    *export = made;
    return 0;
}

int gpu_export_make(void *address, size_t size, struct gpu_export *export, int *fds, struct failure *failure)
{
    struct gpu_memory *memory;
    struct gpu_offer offer;
    int error = gpu_identify(address, size, &memory, failure);
    if (error)
        return error;
    if (!memory)
        return failure_set(failure, CAUSE_NO_PATH, "%p is host memory, which CUDA does not export", address);
    gpu_offer_make(memory, false, true, &offer);
    error = take_offer(memory, &offer, export, fds, failure);
    gpu_offer_free(&offer);
    gpu_memory_free(memory);
    return error;
}

/* CUDA opens no handle in the process that made it, and there is no need: the address is the same. */
static CUresult reach_own(const struct gpu_memory *home, const struct gpu_export *export)
{
    struct gpu_pointer pointer;
    struct gpu_memory *whole = NULL;
    struct failure ignored;
    if (gpu_pointer_query((void *)export->base, &pointer, &ignored) || !pointer.on_gpu ||
        pointer.buffer_id != export->buffer_id ||
        gpu_identify((void *)export->base, export->size, &whole, &ignored))
        return CUDA_ERROR_INVALID_VALUE;
    gpu_memory_free(whole);
    if (!pointer.context)
        return pointer.device == home->ordinal
                   ? CUDA_SUCCESS
                   : foreign_allow(home->cuda, (struct foreign){export->base, export->size}, home->ordinal);
    if (pointer.context == home->context)
        return CUDA_SUCCESS;
    CUresult result = home->cuda->cuCtxEnablePeerAccess(pointer.context, 0);
    return result == CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED ? CUDA_SUCCESS : result;
}

static CUresult open_import(struct gpu_import *import, const int *fds)
{
    const struct gpu_memory *home = import->work->home;
    const struct gpu_export *export = &import->export;
    if (memcmp(export->process, process_name(), sizeof(export->process)) == 0)
        return reach_own(home, export);
    if (export->chunk_count > (fds ? GPU_EXPORT_CHUNKS_MAX : 0))
        return CUDA_ERROR_INVALID_VALUE;
    CUresult result = export->chunk_count
                          ? foreign_map_chunks(home->cuda, export->chunk_sizes, fds, export->chunk_count,
                                               home->ordinal, &import->opened)
                          : foreign_open_legacy(home->cuda, export->ipc_handle, sizeof(export->ipc_handle),
                                                &import->opened);
    return !result && import->opened.size < export->size ? CUDA_ERROR_INVALID_VALUE : result;
}

int gpu_import_open(struct gpu_work *work, const struct gpu_export *export, const int *fds,
                    struct gpu_import **import, void **base, struct failure *failure)
{
    struct gpu_import *made = malloc(sizeof(*made));
    if (!made)
        return failure_set(failure, CAUSE_NO_MEMORY, "%s", cause_text(CAUSE_NO_MEMORY));
    *made = (struct gpu_import){.work = work, .export = *export};
    CUresult result = IN_CONTEXT(work, open_import(made, fds));
    if (result) {
        gpu_import_close(made);
        return failure_set(
            failure, CAUSE_NO_PATH,
            "GPU %d cannot open another rank's memory (%s); that needs GPUs that see and reach "
            "each other, and the same user and PID namespace",
            work->home->ordinal, cuda_error_name(result));
    }
    *base = (void *)(made->opened.base ?: made->export.base);
    *import = made;
    return 0;
}

void gpu_import_close(struct gpu_import *import)
{
    if (!import)
        return;
    const struct cuda_driver *cuda = import->work->home->cuda;
    const struct gpu_export *export = &import->export;
    if (import->opened.base && memory_enter_to_release(import->work->home)) {
        if (export->chunk_count)
            foreign_unmap_chunks(cuda, import->opened, export->chunk_sizes, export->chunk_count);
        else
            cuda->cuIpcCloseMemHandle(import->opened.base);
        memory_leave(import->work->home);
    }
    free(import);
}
