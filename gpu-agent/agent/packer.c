#include "gpu-agent/agent/packer.h"

#include "gpu-agent/agent/lane.h"
#include "gpu-agent/kernels/image.h"

#define SCRATCH_BYTES (4 * MIB)
#define HOST_TABLE_BYTES (PACKER_STEPS * LAUNCH_TABLE_BYTES)
/* After the steps' tables comes one for the lanes of other GPUs, which the stream's order guards. */
#define WORKSPACE_BYTES (SCRATCH_BYTES + HOST_TABLE_BYTES + LAUNCH_TABLE_BYTES)

#define KERNEL_NAME(name) #name,

/* Asking for a function loads it. Left to its first launch, that could hold up every lane. */
static CUresult load_kernels(const struct cuda_driver *cuda, struct packer *packer)
{
    static const char *const names[] = {LAYOUT_KERNELS(KERNEL_NAME)};
    CUmodule module;
    if (!cuda->cuModuleLoadData || !cuda->cuModuleGetFunction || !cuda->cuLaunchKernel)
        return CUDA_ERROR_NOT_SUPPORTED;
    CUresult result = cuda->cuModuleLoadData(&module, layout_kernels_image);
    for (size_t i = 0; i < KERNEL_COUNT && !result; i++)
        result = cuda->cuModuleGetFunction(&packer->kernels[i], module, names[i]);
    return result;
}

static CUresult make_workspaces(const struct packer *packer, struct lane *lanes, size_t count)
{
    const struct cuda_driver *cuda = lanes->cuda;
    CUdeviceptr device;
    void *host;
    CUresult result = cuda->cuMemAlloc(&device, count * WORKSPACE_BYTES);
    if (result)
        return result;
    result = cuda->cuMemHostAlloc(&host, count * HOST_TABLE_BYTES, CU_MEMHOSTALLOC_PORTABLE);
    if (result) {
        cuda->cuMemFree(device);
        return result;
    }
    for (size_t i = 0; i < count; i++, device += WORKSPACE_BYTES)
        lanes[i].workspace = (struct workspace){.packer = packer,
                                                .host_tables = (char *)host + i * HOST_TABLE_BYTES,
                                                .tables = device + SCRATCH_BYTES,
                                                .scratch = device};
    return CUDA_SUCCESS;
}

const char *packer_open(struct packer *packer, struct lane *lanes, size_t lane_count)
{
    const struct cuda_driver *cuda = lanes->cuda;
    if (!layout_kernels_image)
        return "it was built without nvcc";
    CUresult result = load_kernels(cuda, packer);
    if (!result)
        result = cuda->cuStreamCreate(&packer->uploads, CU_STREAM_NON_BLOCKING);
    if (!result)
        result = cuda->cuEventCreate(&packer->handover, CU_EVENT_DISABLE_TIMING);
    if (!result)
        result = make_workspaces(packer, lanes, lane_count);
    return result ? cuda_error_name(result) : NULL;
}

/* A kernel reaches over PCIe only for scattered host memory. For the rest the copy engines are faster, and
 * leave the multiprocessors to the clients. */
static bool goes_through_scratch(const struct copy *copy)
{
    return copy->source_lane || (copy->host_side && !copy->host_side->cursor.layout);
}

bool packer_accepts(const struct lane *lane, struct copy *copy)
{
    if (!lane->workspace.packer || (copy->source_lane && !copy->source_lane->workspace.packer))
        return false;
    if (!copy->host_side || goes_through_scratch(copy))
        return true;
    CUdeviceptr alias;
    if (lane->cuda->cuMemHostGetDevicePointer(&alias, (void *)copy->host_side->base, 0))
        return false;
    copy->host_side->base = alias;
    return true;
}

/* The event belongs to the context of the stream that is waited for. */
static CUresult follow(const struct lane *leader, CUstream leading, CUstream following)
{
    CUevent event = leader->workspace.packer->handover;
    CUresult result = leader->cuda->cuEventRecord(event, leading);
    return result ? result : leader->cuda->cuStreamWaitEvent(following, event, 0);
}

static CUresult upload(const struct cuda_driver *cuda, const struct tables *tables, CUstream stream)
{
    if (!tables->count)
        return CUDA_SUCCESS;
    return cuda->cuMemcpyHtoDAsync(tables->address, tables->words, tables->count * sizeof(uint64_t), stream);
}

static CUresult run(const struct lane *lane, struct launch *launch, struct copy *copy)
{
    const struct packer *packer = lane->workspace.packer;
    CUresult result = upload(lane->cuda, &launch->tables, packer->uploads);
    if (!result && launch->tables.count)
        result = follow(lane, packer->uploads, lane->stream);
    if (!result)
        result = launch_queue(lane->cuda, launch, packer->kernels, lane->stream);
    copy->kernels += !result;
    return result;
}

static void advance(struct copy *copy, uint32_t bytes)
{
    copy->begun = true;
    cursor_skip(&copy->dst.cursor, bytes);
    cursor_skip(&copy->src.cursor, bytes);
}

static bool side_continues(const struct copy_side *side, const struct copy_side *before)
{
    return side->base == before->base && !side->cursor.layout == !before->cursor.layout &&
           cursor_extent(&side->cursor).position == before->cursor.end;
}

/* The moves of one launch run in any order, so only successive chunks of a stream may share one. */
static struct copy *continuation(const struct lane *lane, const struct copy *copy)
{
    if (!copy->mergeable || copy->link.next == &lane->waiting)
        return NULL;
    struct copy *next = container_of(copy->link.next, struct copy, link);
    bool continues = side_continues(&next->dst, &copy->dst) && side_continues(&next->src, &copy->src);
    return next->by_kernel && continues ? next : NULL;
}

static CUresult queue_direct(const struct lane *lane, struct copy *first, struct tables tables)
{
    struct launch launch = {.tables = tables};
    uint32_t bytes;
    for (struct copy *copy = first;
         copy && (bytes = launch_add(&launch, &copy->dst, &copy->src, copy->dst.cursor.left));) {
        advance(copy, bytes);
        if (!copy->dst.cursor.left)
            copy = continuation(lane, copy);
    }
    return run(lane, &launch, first);
}

static struct copy_side scratch_of(const struct lane *lane)
{
    struct copy_side side = {.base = lane->workspace.scratch};
    cursor_start(&side.cursor, (struct extent){0}, SCRATCH_BYTES);
    return side;
}

static CUdeviceptr address_of(const struct copy_side *contiguous)
{
    return contiguous->base + cursor_extent(&contiguous->cursor).position;
}

/* On the source's GPU, in that one's context. */
static CUresult gather_on_peer(const struct lane *lane, struct launch *launch, struct copy *copy)
{
    const struct cuda_driver *cuda = lane->cuda;
    const struct lane *peer = copy->source_lane;
    CUresult result = cuda->cuCtxSetCurrent(peer->context);
    if (!result)
        result = upload(cuda, &launch->tables, peer->stream);
    if (!result)
        result = launch_queue(cuda, launch, peer->workspace.packer->kernels, peer->stream);
    copy->kernels += !result;
    CUresult followed = follow(peer, peer->stream, lane->stream);
    CUresult returned = cuda->cuCtxSetCurrent(lane->context);
    return result ?: followed ?: returned;
}

static CUresult cross(const struct lane *lane, const struct copy *copy, CUdeviceptr to, CUdeviceptr from,
                      uint32_t bytes)
{
    const struct lane *peer = copy->source_lane;
    if (!peer)
        return lane->cuda->cuMemcpyAsync(to, from, bytes, lane->stream);
    CUresult result =
        lane->cuda->cuMemcpyPeerAsync(to, lane->context, from, peer->context, bytes, lane->stream);
    /* The peer must not fill its scratch again before this has read it. */
    return result || !copy->src.cursor.layout ? result : follow(lane, lane->stream, peer->stream);
}

/* Gathers into the scratch of the source's GPU, crosses in one piece, and scatters from the scratch of the
 * destination's. A contiguous side needs neither kernel nor scratch. */
static CUresult queue_through_scratch(const struct lane *lane, struct copy *copy, struct tables tables)
{
    const struct lane *peer = copy->source_lane;
    struct copy_side from = copy->src.cursor.layout ? scratch_of(peer ?: lane) : copy->src;
    struct copy_side to = copy->dst.cursor.layout ? scratch_of(lane) : copy->dst;
    struct launch gather = {.tables = tables}, scatter = {.tables = tables};
    if (peer) {
        gather.tables.words += LAUNCH_TABLE_BYTES / 2 / sizeof(uint64_t);
        gather.tables.address = peer->workspace.tables + HOST_TABLE_BYTES;
    }
    uint32_t bytes = MIN(copy->dst.cursor.left, SCRATCH_BYTES);
    if (copy->src.cursor.layout)
        bytes = launch_add(&gather, &from, &copy->src, bytes);
    if (copy->dst.cursor.layout)
        bytes = launch_add(&scatter, &copy->dst, &to, bytes);

    CUresult result = CUDA_SUCCESS;
    if (gather.move_count)
        result = peer ? gather_on_peer(lane, &gather, copy) : run(lane, &gather, copy);
    if (!result)
        result = cross(lane, copy, address_of(&to), address_of(&from), bytes);
    if (!result && scatter.move_count)
        result = run(lane, &scatter, copy);
    advance(copy, bytes);
    return result;
}

CUresult packer_queue(struct lane *lane)
{
    struct workspace *workspace = &lane->workspace;
    struct copy *copy = list_first(&lane->waiting, struct copy, link);
    size_t part = workspace->steps_begun++ % PACKER_STEPS * LAUNCH_TABLE_BYTES;
    struct tables tables = {(uint64_t *)(workspace->host_tables + part), workspace->tables + part, 0};
    return goes_through_scratch(copy) ? queue_through_scratch(lane, copy, tables)
                                      : queue_direct(lane, copy, tables);
}
