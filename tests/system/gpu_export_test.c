/* A client without the library lies about its GPU exports. Each lie is refused. */
#include "tests/system/gpu_cases.h"

#ifdef HAVE_CUDA
#include "proto/shm.h"
#include "tests/support/raw_client.h"

#define BYTES (2 * MIB)

/* A true registration of BYTES bytes, for a case to spoil. */
struct claim {
    Ctl__RegionSpec spec;
    Ctl__GpuExport export;
    Ctl__VmmChunk chunks[2], *chunk_list[2];
    int fds[2];
    CUuuid uuid;
    CUipcMemHandle handle;
};

static void close_boxed(void *fd)
{
    close(*(int *)fd);
}

static int scoped_fd(int fd)
{
    int *box = scoped_alloc(sizeof(*box));
    *box = must(fd);
    cleanup_add(close_boxed, box);
    return fd;
}

/* Returns the error's text, or "". */
static const char *register_claim(struct raw_client *raw, struct claim claim)
{
    static uint32_t handles;
    Ctl__RegionSpec *specs[] = {&claim.spec};
    Ctl__Register add = CTL__REGISTER__INIT;
    Ctl__Call call = CTL__CALL__INIT;
    claim.spec.handle = ++handles;
    claim.spec.export = &claim.export;
    claim.export.uuid.data = (uint8_t *)&claim.uuid;
    claim.export.ipc_handle.data = (uint8_t *)&claim.handle;
    claim.export.chunks = claim.chunk_list;
    for (size_t i = 0; i < ARRAY_SIZE(claim.chunks); i++)
        claim.chunk_list[i] = &claim.chunks[i];
    add.n_regions = 1;
    add.regions = specs;
    call.body_case = CTL__CALL__BODY_ADD;
    call.add = &add;
    return raw_call(raw, &call, claim.fds, claim.export.n_chunks)->error;
}

static struct claim claim_new(void)
{
    struct claim claim = {CTL__REGION_SPEC__INIT, CTL__GPU_EXPORT__INIT,
                          .chunks = {CTL__VMM_CHUNK__INIT, CTL__VMM_CHUNK__INIT}};
    claim.spec.gpu = true;
    claim.spec.size = BYTES;
    claim.export.uuid.len = sizeof(claim.uuid);
    must_cuda(cuda_driver()->cuDeviceGetUuid(&claim.uuid, 0));
    return claim;
}

#define EXPECT_REFUSAL(raw, truth, lie, reason)                                                              \
    do {                                                                                                     \
        struct claim claim = (truth);                                                                        \
        (lie);                                                                                               \
        expect_text(register_claim(raw, claim), reason);                                                     \
    } while (0)

static void check_range_lies(struct raw_client *raw, struct claim truth)
{
    EXPECT_REFUSAL(raw, truth, claim.spec.size++, "leaves its GPU allocation");
    EXPECT_REFUSAL(raw, truth, claim.export.offset = 1, "leaves its GPU allocation");
    EXPECT_REFUSAL(raw, truth, claim.export.offset = UINT64_MAX, "leaves its GPU allocation");
    EXPECT_REFUSAL(raw, truth, claim.uuid.bytes[0] ^= 1, "does not see GPU-");
    EXPECT_REFUSAL(raw, truth, claim.export.uuid.len = 3, "malformed");
}

static void expect_same_agent(const struct daemon *daemon)
{
    assert_string_equal(json_text_at(daemon_report(daemon, "status"), "agent.state"), "running");
    assert_int_equal(daemon_number(daemon, "agent.restarts"), 0);
}

static void lies_about_a_legacy_handle(void)
{
    struct daemon *daemon = local_daemon(NULL);
    struct claim truth = claim_new();
    CUdeviceptr address;
    gpu_enter();
    must_cuda(cuda_driver()->cuMemAlloc(&address, BYTES));
    must_cuda(cuda_driver()->cuIpcGetMemHandle(&truth.handle, address));
    truth.export.ipc_handle.len = sizeof(truth.handle);

    struct raw_client *raw = raw_open(daemon);
    check_range_lies(raw, truth);
    EXPECT_REFUSAL(raw, truth, claim.handle = (CUipcMemHandle){0}, "cannot open the CUDA IPC handle");
    EXPECT_REFUSAL(raw, truth, claim.export.ipc_handle.len = 63, "malformed");
    assert_string_equal(register_claim(raw, truth), "");
    check_range_lies(raw, truth); /* now against an import that is open */
    expect_same_agent(daemon);

    daemon_stop(daemon);
    must_cuda(cuda_driver()->cuMemFree(address));
    gpu_leave();
}

static int exported_chunk(void)
{
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                      .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                      .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
    CUmemGenericAllocationHandle handle;
    int fd;
    gpu_enter();
    must_cuda(cuda_driver()->cuMemCreate(&handle, BYTES, &properties, 0));
    must_cuda(cuda_driver()->cuMemExportToShareableHandle(&fd, handle, properties.requestedHandleTypes, 0));
    must_cuda(cuda_driver()->cuMemRelease(handle));
    gpu_leave();
    return scoped_fd(fd);
}

static void lies_about_chunks(void)
{
    struct daemon *daemon = local_daemon(NULL);
    struct claim truth = claim_new();
    truth.export.n_chunks = 2;
    truth.spec.size = 2 * BYTES;
    for (size_t i = 0; i < 2; i++) {
        truth.chunks[i].size = BYTES;
        truth.fds[i] = exported_chunk();
    }
    struct raw_client *raw = raw_open(daemon);
    int other_file = scoped_fd(shm_create("no chunk", BYTES));
    assert_string_equal(register_claim(raw, truth), "");
    unsigned descriptors = open_descriptors(daemon->pid);

    check_range_lies(raw, truth);
    EXPECT_REFUSAL(raw, truth, claim.chunks[1].size = 2 * BYTES, "cannot map the VMM chunks");
    EXPECT_REFUSAL(raw, truth, claim.chunks[1].size = 0, "cannot map the VMM chunks");
    EXPECT_REFUSAL(raw, truth, claim.chunks[1].size = -BYTES, "cannot map the VMM chunks");
    EXPECT_REFUSAL(raw, truth, claim.fds[1] = other_file, "cannot map the VMM chunks");
    EXPECT_REFUSAL(raw, truth, claim.export.ipc_handle.len = sizeof(claim.handle), "malformed");
    wait_until(open_descriptors(daemon->pid) <= descriptors);
    expect_same_agent(daemon);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {CASE(lies_about_a_legacy_handle), CASE(lies_about_chunks)};
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}

#endif
