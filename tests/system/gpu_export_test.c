/* A client without the library lies about its GPU exports. Each lie is refused. */
#include "tests/system/gpu_cases.h"

#if __has_include(<cuda.h>)
#include "proto/control.pb-c.h"
#include "proto/message.h"
#include "proto/ring.h"
#include "proto/shm.h"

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
static const char *exchange(int socket, Ctl__Call *call, const int *fds, size_t fd_count)
{
    struct message_reader reader = {0};
    struct message message;
    call->serial = 1;
    must(message_send(socket, &call->base, fds, fd_count));
    must(message_read(&reader, socket, &ctl__reply__descriptor, MIB, &message));
    const Ctl__Reply *reply = (const Ctl__Reply *)message.body;
    const char *error = scoped_text("%s", reply->error);
    assert_int_equal(reply->status != 0, error[0] != '\0');
    message_free(&message);
    return error;
}

static int connect_bare(const struct daemon *daemon)
{
    int socket = scoped_fd(socket_connect(daemon->socket));
    int fds[] = {scoped_fd(shm_create("rings", sizeof(struct rings))), scoped_fd(shm_create("arena", MIB))};
    Ctl__Hello hello = CTL__HELLO__INIT;
    Ctl__Call call = CTL__CALL__INIT;
    hello.oldest_version = hello.newest_version = CONTROL_VERSION;
    hello.rings = true;
    call.body_case = CTL__CALL__BODY_HELLO;
    call.hello = &hello;
    assert_string_equal(exchange(socket, &call, fds, ARRAY_SIZE(fds)), "");
    return socket;
}

static const char *register_claim(int socket, struct claim claim)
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
    return exchange(socket, &call, claim.fds, claim.export.n_chunks);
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

#define EXPECT_REFUSAL(socket, truth, lie, reason)                                                           \
    do {                                                                                                     \
        struct claim claim = (truth);                                                                        \
        (lie);                                                                                               \
        expect_text(register_claim(socket, claim), reason);                                                  \
    } while (0)

static void check_range_lies(int socket, struct claim truth)
{
    EXPECT_REFUSAL(socket, truth, claim.spec.size++, "leaves its GPU allocation");
    EXPECT_REFUSAL(socket, truth, claim.export.offset = 1, "leaves its GPU allocation");
    EXPECT_REFUSAL(socket, truth, claim.export.offset = UINT64_MAX, "leaves its GPU allocation");
    EXPECT_REFUSAL(socket, truth, claim.uuid.bytes[0] ^= 1, "does not see GPU-");
    EXPECT_REFUSAL(socket, truth, claim.export.uuid.len = 3, "malformed");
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

    int socket = connect_bare(daemon);
    check_range_lies(socket, truth);
    EXPECT_REFUSAL(socket, truth, claim.handle = (CUipcMemHandle){0}, "cannot open the CUDA IPC handle");
    EXPECT_REFUSAL(socket, truth, claim.export.ipc_handle.len = 63, "malformed");
    assert_string_equal(register_claim(socket, truth), "");
    check_range_lies(socket, truth); /* now against an import that is open */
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
    int socket = connect_bare(daemon), other_file = scoped_fd(shm_create("no chunk", BYTES));
    assert_string_equal(register_claim(socket, truth), "");
    unsigned descriptors = open_descriptors(daemon->pid);

    check_range_lies(socket, truth);
    EXPECT_REFUSAL(socket, truth, claim.chunks[1].size = 2 * BYTES, "cannot map the VMM chunks");
    EXPECT_REFUSAL(socket, truth, claim.chunks[1].size = 0, "cannot map the VMM chunks");
    EXPECT_REFUSAL(socket, truth, claim.chunks[1].size = -BYTES, "cannot map the VMM chunks");
    EXPECT_REFUSAL(socket, truth, claim.fds[1] = other_file, "cannot map the VMM chunks");
    EXPECT_REFUSAL(socket, truth, claim.export.ipc_handle.len = sizeof(claim.handle), "malformed");
    wait_until(open_descriptors(daemon->pid) <= descriptors);
    expect_same_agent(daemon);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {CASE(lies_about_a_legacy_handle), CASE(lies_about_chunks)};
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}

#endif
