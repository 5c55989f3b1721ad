/* Exporting GPU memory: as a dma-buf for the NIC, and as IPC or VMM handles for the agent. */
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "gpu-agent/memory.h"
#include "proto/message.h"
#include "proto/shm.h"

/* A region's message also carries a dma-buf. */
#define CHUNKS_MAX (MESSAGE_FDS_MAX - 1)

/* The daemon opens equally named chunks once. The secret keeps other clients from naming ours. */
struct chunks_name {
    uint8_t secret[16];
    uint64_t address, buffer_id;
};

/* An export and all that it points to, in one allocation. */
struct export
{
    Ctl__GpuExport message;
    CUuuid uuid;
    CUipcMemHandle handle;
    struct chunks_name name;
    Ctl__VmmChunk chunks[]; /* then as many pointers to them, then as many descriptors */
};

/* One for the process, as addresses are. */
static uint8_t secret[16];

static void make_secret(void)
{
    random_fill(secret, sizeof(secret));
}

__attribute__((format(printf, 2, 3))) static void explain(struct gpu_offer *offer, const char *format, ...)
{
    size_t used = strlen(offer->why);
    if (used)
        used += snprintf(offer->why + used, sizeof(offer->why) - used, ". ");
    if (used >= sizeof(offer->why))
        return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(offer->why + used, sizeof(offer->why) - used, format, arguments);
    va_end(arguments);
}

static void close_on_exec(int fd)
{
    fcntl(fd, F_SETFD, FD_CLOEXEC);
}

static void offer_dmabuf(const struct gpu_memory *memory, struct gpu_offer *offer)
{
    int supported = 0;
    CUresult result =
        memory->cuda->cuDeviceGetAttribute(&supported, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, memory->device);
    if (!result && !supported) {
        explain(offer, "not direct: the GPU has no dma-buf; that needs a data-centre GPU and the open kernel "
                       "modules");
        return;
    }
    size_t page = sysconf(_SC_PAGESIZE), before = memory->address % page;
    int fd = -1;
    if (!result)
        result = memory->cuda->cuMemGetHandleForAddressRange(&fd, memory->address - before,
                                                             roundup(before + memory->size, page),
                                                             CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0);
    if (result) {
        bool flag_may_lack = memory->kind == MEMORY_VMM && !memory->allocated;
        explain(offer, "not direct: no dma-buf (%s); %s", cuda_error_name(result),
                flag_may_lack && result != CUDA_ERROR_OUT_OF_MEMORY
                    ? "create it with gpuDirectRDMACapable"
                    : "check BAR1 use with nvidia-smi -q, and ulimit -n");
        return;
    }
    close_on_exec(fd);
    offer->dmabuf = fd;
    offer->dmabuf_offset = before;
}

static struct export *export_new(size_t chunk_count, struct gpu_offer *offer)
{
    struct export *export =
        calloc(1, sizeof(*export) + chunk_count * (sizeof(Ctl__VmmChunk) + sizeof(void *) + sizeof(int)));
    if (!export)
        return NULL;
    ctl__gpu_export__init(&export->message);
    export->message.uuid = (ProtobufCBinaryData){sizeof(export->uuid), (uint8_t *)&export->uuid};
    export->message.chunks = (Ctl__VmmChunk **)(export->chunks + chunk_count);
    offer->chunk_fds = (int *)(export->message.chunks + chunk_count);
    offer->export = &export->message;
    return export;
}

static void drop_export(struct gpu_offer *offer)
{
    for (size_t i = 0; offer->export && i < offer->export->n_chunks; i++)
        close(offer->chunk_fds[i]);
    free(offer->export);
    offer->export = NULL;
    offer->chunk_fds = NULL;
}

/* A handle always stands for the whole allocation, whichever address it is asked for. */
static CUresult export_legacy(const struct gpu_memory *memory, struct gpu_offer *offer)
{
    CUdeviceptr base;
    size_t size;
    CUresult result = memory->cuda->cuMemGetAddressRange(&base, &size, memory->address);
    if (result)
        return result;
    struct export *export = export_new(0, offer);
    if (!export)
        return CUDA_ERROR_OUT_OF_MEMORY;
    export->message.offset = memory->address - base;
    export->message.ipc_handle = (ProtobufCBinaryData){sizeof(export->handle), (uint8_t *)&export->handle};
    return memory->cuda->cuIpcGetMemHandle(&export->handle, base);
}

static CUresult count_chunks(const struct gpu_memory *memory, CUdeviceptr *first, size_t *count)
{
    CUdeviceptr base;
    size_t size;
    for (CUdeviceptr at = memory->address; at < memory->address + memory->size; at = base + size) {
        CUresult result = memory->cuda->cuMemGetAddressRange(&base, &size, at);
        if (result)
            return result;
        if ((*count)++ == 0)
            *first = base;
    }
    return CUDA_SUCCESS;
}

/* Gives CUDA_ERROR_NOT_PERMITTED for a chunk that was created without a descriptor for its handle type. */
static CUresult export_chunk(const struct cuda_driver *cuda, CUdeviceptr address, int *fd)
{
    CUmemGenericAllocationHandle handle;
    CUmemAllocationProp properties = {0};
    CUresult result = cuda->cuMemRetainAllocationHandle(&handle, (void *)address);
    if (result)
        return result;
    result = cuda->cuMemGetAllocationPropertiesFromHandle(&properties, handle);
    if (!result && !(properties.requestedHandleTypes & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR))
        result = CUDA_ERROR_NOT_PERMITTED;
    if (!result)
        result = cuda->cuMemExportToShareableHandle(fd, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    cuda->cuMemRelease(handle);
    return result;
}

static void name_chunks(const struct cuda_driver *cuda, CUdeviceptr first, struct export *export)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_secret);
    memcpy(export->name.secret, secret, sizeof(secret));
    export->name.address = first;
    if (!cuda->cuPointerGetAttribute(&export->name.buffer_id, CU_POINTER_ATTRIBUTE_BUFFER_ID, first))
        export->message.chunks_name = (ProtobufCBinaryData){sizeof(export->name), (uint8_t *)&export->name};
}

static CUresult export_chunks(const struct gpu_memory *memory, struct gpu_offer *offer)
{
    CUdeviceptr at = 0, base;
    size_t count = 0, size;
    CUresult result = count_chunks(memory, &at, &count);
    if (result)
        return result;
    struct export *export = count <= CHUNKS_MAX ? export_new(count, offer) : NULL;
    if (!export)
        return CUDA_ERROR_OUT_OF_MEMORY;
    export->message.offset = memory->address - at;
    name_chunks(memory->cuda, at, export);
    for (size_t i = 0; i < count; i++, at += size) {
        result = memory->cuda->cuMemGetAddressRange(&base, &size, at);
        if (!result)
            result = export_chunk(memory->cuda, at, &offer->chunk_fds[i]);
        if (result)
            return result;
        close_on_exec(offer->chunk_fds[i]);
        ctl__vmm_chunk__init(&export->chunks[i]);
        export->chunks[i].size = size;
        export->message.chunks[export->message.n_chunks++] = &export->chunks[i];
    }
    return CUDA_SUCCESS;
}

static void offer_ipc(const struct gpu_memory *memory, struct gpu_offer *offer)
{
    bool vmm = memory->kind == MEMORY_VMM;
    CUresult result = vmm ? export_chunks(memory, offer) : export_legacy(memory, offer);
    if (!result)
        result = memory->cuda->cuDeviceGetUuid((CUuuid *)offer->export->uuid.data, memory->device);
    if (!result)
        return;
    drop_export(offer);
    if (!vmm)
        explain(offer, "not ipc: CUDA gives no IPC handle (%s); use gpurdma_alloc", cuda_error_name(result));
    else if (result == CUDA_ERROR_NOT_PERMITTED)
        explain(offer, "not ipc: the VMM memory has no exportable handle; create it with "
                       "CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR");
    else
        explain(offer,
                "not ipc: cannot export the VMM chunks (%s); each takes a descriptor, so raise ulimit -n or "
                "register smaller ranges",
                cuda_error_name(result));
}

void gpu_offer_make(struct gpu_memory *memory, bool want_dmabuf, bool want_ipc, struct gpu_offer *offer)
{
    *offer = (struct gpu_offer){.dmabuf = -1};
    if (memory->kind == MEMORY_MANAGED || memory->kind == MEMORY_POOL) {
        explain(offer, "%s cannot be exported; use gpurdma_alloc or cudaMalloc",
                memory->kind == MEMORY_POOL ? "pool memory (cudaMallocAsync)" : "managed memory");
        return;
    }
    CUresult result = memory_enter(memory);
    if (result) {
        explain(offer, "the memory's context is unusable (%s); keep it until the region is released",
                cuda_error_name(result));
        return;
    }
    if (want_ipc)
        offer_ipc(memory, offer);
    else
        explain(offer, "no ipc way: the daemon has no gpurdma-agent, or is set to agent = off");
    if (want_dmabuf)
        offer_dmabuf(memory, offer);
    memory_leave(memory);
}

void gpu_offer_free(struct gpu_offer *offer)
{
    drop_export(offer);
    if (offer->dmabuf >= 0)
        close(offer->dmabuf);
    offer->dmabuf = -1;
}
