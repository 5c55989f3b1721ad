/* Each kind of GPU memory gets its way, and copies to and from it are right. */
#include "tests/system/gpu_cases.h"

#ifdef HAVE_CUDA

#define BUFFER_BYTES (4 * MIB + 70001)
#define CHUNK_BYTES (2 * MIB)

struct kind {
    const char *name;
    struct buffer *(*make)(gpurdma_client *client, const struct kind *kind, size_t size);
    enum memory memory;
    const char *reason; /* why it is staged; NULL if it is not */
};

static void release_if_held(void *object)
{
    struct buffer *buffer = object;
    if (buffer->region)
        must(gpurdma_release(buffer->region));
}

static struct buffer *describe_range(gpurdma_client *client, CUdeviceptr address, size_t size)
{
    struct buffer *buffer = scoped_alloc(sizeof(*buffer));
    *buffer = (struct buffer){client, NULL, MEMORY_GPU_INTERIOR, (uint8_t *)address, size, NULL, {0}};
    return cleanup_add(release_if_held, buffer);
}

static struct buffer *register_range(gpurdma_client *client, CUdeviceptr address, size_t size)
{
    struct buffer *buffer = describe_range(client, address, size);
    must(gpurdma_register(client, buffer->address, size, 0, &buffer->region));
    return buffer;
}

static void free_plain(void *address)
{
    gpu_enter();
    must_cuda(cuda_driver()->cuMemFree((CUdeviceptr)address));
    gpu_leave();
}

static CUdeviceptr plain_memory(size_t size)
{
    CUdeviceptr address;
    gpu_enter();
    must_cuda(cuda_driver()->cuMemAlloc(&address, size));
    gpu_leave();
    cleanup_add(free_plain, (void *)address);
    return address;
}

struct reservation {
    CUdeviceptr base;
    size_t size, mapped;
};

static void free_reservation(void *object)
{
    const struct reservation *reservation = object;
    must_cuda(cuda_driver()->cuMemUnmap(reservation->base, reservation->mapped));
    must_cuda(cuda_driver()->cuMemAddressFree(reservation->base, reservation->size));
}

/* Chunks that cover size bytes, and after them a hole. */
static CUdeviceptr vmm_memory(size_t size, CUmemAllocationHandleType handle_type)
{
    const struct cuda_driver *cuda = cuda_driver();
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                      .requestedHandleTypes = handle_type,
                                      .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
    CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    struct reservation *made = scoped_alloc(sizeof(*made));
    made->size = roundup(size, CHUNK_BYTES) + CHUNK_BYTES;
    gpu_enter();
    must_cuda(cuda->cuMemAddressReserve(&made->base, made->size, 0, 0, 0));
    for (; made->mapped < size; made->mapped += CHUNK_BYTES) {
        CUmemGenericAllocationHandle handle;
        must_cuda(cuda->cuMemCreate(&handle, CHUNK_BYTES, &properties, 0));
        must_cuda(cuda->cuMemMap(made->base + made->mapped, CHUNK_BYTES, 0, handle, 0));
        must_cuda(cuda->cuMemRelease(handle));
    }
    must_cuda(cuda->cuMemSetAccess(made->base, made->mapped, &access, 1));
    gpu_leave();
    cleanup_add(free_reservation, made);
    return made->base;
}

static void free_pooled(void *address)
{
    gpu_enter();
    must_cuda(cuda_driver()->cuMemFreeAsync((CUdeviceptr)address, NULL));
    must_cuda(cuda_driver()->cuStreamSynchronize(NULL));
    gpu_leave();
}

static struct buffer *make_pooled(gpurdma_client *client, const struct kind *kind, size_t size)
{
    CUdeviceptr address;
    (void)kind;
    gpu_enter();
    must_cuda(cuda_driver()->cuMemAllocAsync(&address, size, NULL));
    must_cuda(cuda_driver()->cuStreamSynchronize(NULL));
    gpu_leave();
    cleanup_add(free_pooled, (void *)address);
    return register_range(client, address, size);
}

static struct buffer *make_unexportable(gpurdma_client *client, const struct kind *kind, size_t size)
{
    (void)kind;
    return register_range(client, vmm_memory(size + 13, CU_MEM_HANDLE_TYPE_NONE) + 13, size);
}

static struct buffer *make_usual(gpurdma_client *client, const struct kind *kind, size_t size)
{
    return buffer_new(client, kind->memory, size, 1);
}

static const struct kind kinds[] = {
    {"alloc", make_usual, MEMORY_GPU, NULL},
    {"interior", make_usual, MEMORY_GPU_INTERIOR, NULL},
    {"vmm", make_usual, MEMORY_GPU_VMM, NULL},
    {"unexportable_vmm", make_unexportable, 0, "CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR"},
    {"managed", make_usual, MEMORY_MANAGED, "managed memory"},
    {"pool", make_pooled, 0, "pool memory"},
};

static const char *hop_of(const struct kind *kind)
{
    return kind->reason ? "staged" : "gpu";
}

static void gets_its_way(const void *argument)
{
    const struct kind *kind = argument;
    gpurdma_client *client = client_open(local_daemon(NULL));
    struct buffer *buffer = kind->make(client, kind, BUFFER_BYTES);
    struct gpurdma_region_info info = region_info(buffer->region);
    assert_int_equal(info.device, 0);
    assert_int_equal(info.ways & (GPURDMA_WAY_IPC | GPURDMA_WAY_STAGED),
                     kind->reason ? GPURDMA_WAY_STAGED : GPURDMA_WAY_IPC);
    expect_text(info.why, kind->reason ? kind->reason : "RDMA");

    gpurdma_region *strict = NULL;
    int result = gpurdma_register(client, buffer->address, buffer->size, GPURDMA_REGISTER_NO_STAGED, &strict);
    assert_int_equal(result, kind->reason ? -EOPNOTSUPP : 0);
    if (strict)
        must(gpurdma_release(strict));
    else
        expect_text(gpurdma_last_error(), kind->reason);
}

static void copies_on_one_node(const void *argument)
{
    const struct kind *kind = argument;
    struct daemon *daemon = local_daemon(NULL);
    gpurdma_client *client = client_open(daemon);
    struct buffer *far = kind->make(client_open(daemon), kind, BUFFER_BYTES);
    const char *path = kind->reason ? NULL : "gpu";
    unsigned uses = kind->reason ? GPURDMA_CHANNEL_STAGED : GPURDMA_CHANNEL_GPU;

    struct buffer *shared = buffer_new(client, MEMORY_SHARED, BUFFER_BYTES, 2);
    /* Left to itself, the planner has the CPU gather the smallest pages. */
    const struct gpurdma_copy_opts *opts =
        kind->reason ? NULL : OPTS(.avoid_channels = GPURDMA_CHANNEL_MEMCPY);
    uint64_t moved = check_copies(
        &(struct matrix){shared, far, .put_path = path, .get_path = path, .uses = uses, .opts = opts});
    assert_int_equal(daemon_counter(daemon, "gpu_bytes"), kind->reason ? 0 : 2 * moved);

    struct buffer *gpu = buffer_new(client, MEMORY_GPU, BUFFER_BYTES, 3);
    check_copies(&(struct matrix){gpu, far, .put_path = path, .get_path = path, .uses = uses});
    struct buffer *heap = buffer_new(client, MEMORY_MALLOC, BUFFER_BYTES, 4);
    check_copies(&(struct matrix){heap, far, .size_cap = MIB + 1, .uses = uses | GPURDMA_CHANNEL_STAGED});
}

static void copies_between_nodes(const void *argument)
{
    const struct kind *kind = argument;
    need_gpu();
    gpurdma_client *here = client_open(daemon_start(NULL)), *there = client_open(daemon_start(NULL));
    struct buffer *far = kind->make(there, kind, BUFFER_BYTES);
    check_copies(&(struct matrix){kind->make(here, kind, BUFFER_BYTES), far,
                                  .put_path = scoped_text("%s tcp %s", hop_of(kind), hop_of(kind)),
                                  .get_path = scoped_text("%s tcp %s", hop_of(kind), hop_of(kind))});
    check_copies(&(struct matrix){buffer_new(here, MEMORY_SHARED, BUFFER_BYTES, 2), far, .size_cap = MIB + 1,
                                  .put_path = scoped_text("tcp %s", hop_of(kind)),
                                  .get_path = scoped_text("%s tcp", hop_of(kind))});
}

static void copies_between_two_gpus(const void *environment)
{
    int count;
    need_gpu();
    must_cuda(cuda_driver()->cuDeviceGetCount(&count));
    if (count < 2)
        skip_because("needs two GPUs");
    gpurdma_client *client = client_open(local_daemon(WORDS(environment)));
    struct buffer *first = buffer_new(client, MEMORY_GPU_VMM, BUFFER_BYTES, 1);
    struct buffer *second = describe_range(client, 0, BUFFER_BYTES);
    must(gpurdma_alloc(client, 1, second->size, (void **)&second->address, &second->region));
    assert_int_equal(region_info(second->region).device, 1);
    check_copies(&(struct matrix){first, second, .put_path = "gpu", .get_path = "gpu"});
    first = buffer_new(client, MEMORY_GPU_INTERIOR, BUFFER_BYTES, 2);
    check_copies(&(struct matrix){first, second, .size_cap = MIB, .put_path = "gpu", .get_path = "gpu"});
}

static void allocation_is_zeroed_and_has_its_blocks_alone(void)
{
    gpurdma_client *client = client_open(local_daemon(NULL));
    CUdeviceptr base;
    size_t size;
    struct buffer *buffer = describe_range(client, 0, 1000);
    must(gpurdma_alloc(client, 0, buffer->size, (void **)&buffer->address, &buffer->region));
    gpu_enter();
    must_cuda(cuda_driver()->cuMemGetAddressRange(&base, &size, (CUdeviceptr)buffer->address));
    gpu_leave();
    assert_int_equal(base, (CUdeviceptr)buffer->address);
    assert_int_equal(size, 2 * MIB);
    buffer->size = size;
    buffer_expect_all(buffer, 0);
}

static void small_neighbours_keep_their_bytes(void)
{
    enum { COUNT = 3, SIZE = 20 * KIB };
    gpurdma_client *client = client_open(local_daemon(NULL));
    struct buffer *host = buffer_new(client, MEMORY_SHARED, SIZE, 9), *small[COUNT];
    for (int i = 0; i < COUNT; i++) {
        small[i] = register_range(client, plain_memory(SIZE), SIZE);
        buffer_fill(small[i], 1 + i);
        require(region_info(small[i]->region).ways & GPURDMA_WAY_IPC);
    }
    check_copies(&(struct matrix){host, small[1], .put_path = "gpu", .get_path = "gpu"});
    must_fail(ERANGE, copy_now(client, small[1]->region, 1, host->region, 0, SIZE, NULL));
    buffer_expect_all(small[0], 1);
    buffer_expect_all(small[2], 3);

    buffer_release(small[0]);
    must(copy_now(client, host->region, 0, small[2]->region, 0, SIZE, NULL));
    buffer_expect_all(host, 3);
}

static void pinned_host_memory_is_host_memory(void)
{
    gpurdma_client *client = client_open(local_daemon(NULL));
    gpurdma_region *region;
    void *address;
    gpu_enter();
    must_cuda(cuda_driver()->cuMemHostAlloc(&address, MIB, 0));
    must(gpurdma_register(client, address, MIB, 0, &region));
    assert_int_equal(region_info(region).device, GPURDMA_HOST);
    must(gpurdma_release(region));
    must_cuda(cuda_driver()->cuMemFreeHost(address));
    gpu_leave();
}

static void bad_ranges_and_devices_are_refused(void)
{
    gpurdma_client *client = client_open(local_daemon(NULL));
    gpurdma_region *region = NULL;
    void *address = (void *)plain_memory(2 * MIB);
    must_fail(ERANGE, gpurdma_register(client, (char *)address + 1, 2 * MIB, 0, &region));
    expect_text(gpurdma_last_error(), "ends after 2097151");
    address = (void *)vmm_memory(2 * CHUNK_BYTES, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    must_fail(ERANGE, gpurdma_register(client, address, 2 * CHUNK_BYTES + 1, 0, &region));
    must_fail(EINVAL, gpurdma_alloc(client, 99, MIB, &address, &region));
    expect_text(gpurdma_last_error(), "no GPU 99");
    must_fail(ENOMEM, gpurdma_alloc(client, 0, (size_t)1 << 44, &address, &region));
    assert_null(region);
}

/* Half lie in one cuMemAlloc, and half in the chunks of one reservation. */
static void many_tensors_share_few_imports(void)
{
    enum { TENSORS = 3000, BYTES = 4 * KIB, SEGMENT = TENSORS / 2 * BYTES };
    const char *trace = scratch_path("trace");
    gpurdma_client *client = client_open(local_daemon(WORDS(scoped_text("CUDA_DOUBLE_TRACE=%s", trace))));
    CUdeviceptr segments[] = {plain_memory(SEGMENT),
                              vmm_memory(SEGMENT, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)};
    struct gpurdma_range *ranges = scoped_alloc(TENSORS * sizeof(*ranges));
    gpurdma_region **regions = scoped_alloc(TENSORS * sizeof(void *));
    for (size_t i = 0; i < TENSORS; i++)
        ranges[i] = (struct gpurdma_range){(void *)(segments[i % 2] + i / 2 * BYTES), BYTES};
    must(gpurdma_register_batch(client, ranges, TENSORS, GPURDMA_REGISTER_NO_STAGED, regions));

    struct buffer *host = buffer_new(client, MEMORY_SHARED, SEGMENT, 1);
    for (size_t i = 0; i < TENSORS; i++) {
        if (i % 97 == 0) {
            must(copy_now(client, regions[i], 0, host->region, i / 2 * BYTES, BYTES, NULL));
            buffer_expect(describe_range(client, segments[i % 2], SEGMENT), i / 2 * BYTES, BYTES, 1,
                          i / 2 * BYTES);
        }
        must(gpurdma_release(regions[i]));
    }
    if (!on_double())
        return;
    assert_int_equal(count_in_file(trace, "cuIpcOpenMemHandle"), 1);
    assert_int_equal(count_in_file(trace, "cuIpcCloseMemHandle"), 1);
    assert_int_equal(count_in_file(trace, "cuMemImportFromShareableHandle"), howmany(SEGMENT, CHUNK_BYTES));
    assert_int_equal(count_in_file(trace, "cuMemUnmap"), howmany(SEGMENT, CHUNK_BYTES));
}

/* More than the agent's ring holds, at every priority. */
static void many_copies_at_once_all_land(void)
{
    enum { COPIES = 3000, BYTES = 1000 };
    gpurdma_client *client = client_open(local_daemon(NULL));
    struct buffer *src = buffer_new(client, MEMORY_GPU, COPIES * BYTES, 1);
    struct buffer *dst = buffer_new(client, MEMORY_GPU_INTERIOR, COPIES * BYTES, 2);
    gpurdma_request *requests = scoped_alloc(COPIES * sizeof(*requests));
    for (size_t i = 0; i < COPIES; i++)
        requests[i] = copy_start(dst->region, i * BYTES, src->region, i * BYTES, BYTES,
                                 OPTS(.priority = (int)(i / 10 % 3) - 1));
    for (size_t i = 0; i < COPIES; i++)
        must(result_of(client, requests[i]));
    buffer_expect_all(dst, 1);
}

static void staging_stays_bounded(void)
{
    enum { BYTES = 64 * MIB };
    need_gpu();
    struct daemon_options options = {.arguments = WORDS("--staging-bytes", "4M")};
    struct daemon *daemons[] = {daemon_start(&options), daemon_start(&options)};
    gpurdma_client *client = client_open(daemons[0]);
    struct buffer *near = buffer_new(client, MEMORY_GPU, BYTES, 1);
    struct buffer *far = buffer_new(client_open(daemons[1]), MEMORY_GPU, BYTES, 2);
    gpurdma_region *attached = buffer_attach(client, far, READ_WRITE);
    must(copy_now(client, attached, 0, near->region, 0, BYTES, NULL));
    buffer_expect_all(far, 1);
    buffer_fill(far, 3);
    must(copy_now(client, near->region, 0, attached, 0, BYTES, NULL));
    buffer_expect_all(near, 3);
    for (size_t i = 0; i < ARRAY_SIZE(daemons); i++) {
        char *status = file_text(scoped_text("/proc/%d/status", daemons[i]->pid));
        assert_in_range(strtol(strstr(status, "RssShmem:") + strlen("RssShmem:"), NULL, 10) * KIB, 0,
                        BYTES / 4);
        assert_int_equal(daemon_number(daemons[i], "staging.bytes"), 4 * MIB);
        assert_int_equal(daemon_counter(daemons[i], "gpu_bytes"), 2 * BYTES);
        wait_until(daemon_number(daemons[i], "staging.in_use_bytes") == 0);
    }
}

static bool runs_at(json_t *hops, const char *stage, uint64_t moment)
{
    for (size_t i = 0; i < json_array_size(hops); i++) {
        json_t *hop = json_array_get(hops, i);
        if (strcmp(json_text_at(hop, "stage"), stage) == 0 && json_number_at(hop, "start_ns") <= moment &&
            moment < json_number_at(hop, "end_ns"))
            return true;
    }
    return false;
}

static bool three_stages_overlap(json_t *hops)
{
    for (size_t i = 0; i < json_array_size(hops); i++) {
        uint64_t moment = json_number_at(json_array_get(hops, i), "start_ns");
        if (runs_at(hops, "source", moment) && runs_at(hops, "network", moment) &&
            runs_at(hops, "destination", moment))
            return true;
    }
    return false;
}

/* How the stages line up is the scheduler's choice, so the copy is repeated until they do. One copy runs at a
 * time, and an engine without overlap would never get there. */
static void stages_are_in_flight_at_once(const void *is_put)
{
    enum { BYTES = 32 * MIB };
    need_gpu();
    struct daemon_options options = {.environment = WORDS("CUDA_DOUBLE_COPY_DELAY_US=1000")};
    struct daemon *daemon = daemon_start(&options);
    gpurdma_client *client = client_open(daemon);
    struct buffer *near = buffer_new(client, MEMORY_GPU, BYTES, 1);
    struct buffer *far = buffer_new(client_open(daemon_start(&options)), MEMORY_GPU, BYTES, 2);
    gpurdma_region *attached = buffer_attach(client, far, READ_WRITE);
    gpurdma_region *dst = is_put ? attached : near->region, *src = is_put ? near->region : attached;
    wait_until(must(copy_now(client, dst, 0, src, 0, BYTES, NULL)) == 0 &&
               three_stages_overlap(json_at(daemon_report(daemon, "trace"), "hops")));
    buffer_expect_all(is_put ? far : near, is_put ? 1 : 2);
}

int main(int argc, char **argv)
{
    const struct test_case others[] = {
        CASE_WITH("copies_between_two_gpus", copies_between_two_gpus, "CUDA_DOUBLE_PEER=1"),
        CASE_WITH("copies_between_two_gpus_apart", copies_between_two_gpus, "CUDA_DOUBLE_PEER=0"),
        CASE(allocation_is_zeroed_and_has_its_blocks_alone),
        CASE(small_neighbours_keep_their_bytes),
        CASE(pinned_host_memory_is_host_memory),
        CASE(bad_ranges_and_devices_are_refused),
        CASE(many_tensors_share_few_imports),
        CASE(many_copies_at_once_all_land),
        CASE(staging_stays_bounded),
        CASE_WITH("stages_of_a_put_are_in_flight_at_once", stages_are_in_flight_at_once, "put"),
        CASE_WITH("stages_of_a_get_are_in_flight_at_once", stages_are_in_flight_at_once, NULL),
    };
    struct test_case cases[3 * ARRAY_SIZE(kinds) + ARRAY_SIZE(others)], *next = cases;
    for (const struct kind *kind = kinds; kind < kinds + ARRAY_SIZE(kinds); kind++) {
        *next++ = CASE_WITH(scoped_text("%s_gets_its_way", kind->name), gets_its_way, kind);
        *next++ = CASE_WITH(scoped_text("%s_copies_on_one_node", kind->name), copies_on_one_node, kind);
        *next++ = CASE_WITH(scoped_text("%s_copies_between_nodes", kind->name), copies_between_nodes, kind);
    }
    memcpy(next, others, sizeof(others));
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}

#endif
