/* Memory within one process. */
#include "tests/cuda/cases/rig.h"

#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

static uint64_t attribute(CUpointer_attribute which, CUdeviceptr address)
{
    uint64_t value = 0;
    OK(cuPointerGetAttribute(&value, which, address));
    return value;
}

static void touch_device_memory(int link)
{
    (void)link;
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    start_cuda();
    *(volatile char *)device_filled(1, 0) = 1;
}

static void the_cpu_faults_on_device_pointers(void)
{
    int status;
    assert_true(waitpid(start_peer(touch_device_memory).pid, &status, 0) > 0);
    assert_true(WIFSIGNALED(status));
    assert_int_equal(WTERMSIG(status), SIGSEGV);
}

static void small_allocations_share_a_block_and_keep_their_bounds(void)
{
    start_cuda();
    CUdeviceptr first = device_filled(512, 1);
    CUdeviceptr second = device_filled(100, 2);
    assert_int_equal(second, first + 512);
    char bytes[513];
    FAILS(INVALID_VALUE, cuMemcpyDtoH(bytes, first, 513));
    FAILS(INVALID_VALUE, cuMemcpyDtoH(bytes, second + 100, 1));
    FAILS(INVALID_VALUE, cuMemcpyDtoH((void *)first, second, 1));
    FAILS(INVALID_VALUE, cuMemcpyHtoD((uintptr_t)bytes, bytes, 1));
    FAILS(INVALID_VALUE, cuMemFree(second + 1));
}

static void addresses_come_back_poisoned_with_a_new_id(void)
{
    start_cuda();
    CUdeviceptr first = device_filled(4 * MIB, 0);
    uint64_t id = attribute(CU_POINTER_ATTRIBUTE_BUFFER_ID, first);
    OK(cuMemFree(first));
    FAILS(INVALID_VALUE, cuMemFree(first));
    CUdeviceptr second;
    OK(cuMemAlloc(&second, 4 * MIB));
    assert_int_equal(second, first);
    assert_int_not_equal(attribute(CU_POINTER_ATTRIBUTE_BUFFER_ID, second), id);
    assert_int_equal(byte_at(second), 0xdb);
    assert_int_equal(byte_at(second + 4 * MIB - 1), 0xdb);
}

static void memory_runs_out(void)
{
    set_switch("MEMORY_MIB", "4");
    start_cuda();
    CUdeviceptr first = device_filled(3 * MIB, 0);
    FAILS(OUT_OF_MEMORY, cuMemAlloc(&(CUdeviceptr){0}, 1));
    OK(cuMemFree(first));
    device_filled(4 * MIB, 0);
}

static void unknown_pointers_fail_one_query_and_not_the_other(void)
{
    start_cuda();
    unsigned type = 7;
    CUpointer_attribute which = CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
    FAILS(INVALID_VALUE, cuPointerGetAttribute(&type, which, (uintptr_t)&type));
    OK(cuPointerGetAttributes(1, &which, (void *[]){&type}, (uintptr_t)&type));
    assert_int_equal(type, 0);
}

static void only_plain_allocations_have_ipc_handles(void)
{
    start_cuda();
    CUdeviceptr others[3] = {vmm_chunks(1, shareable())};
    OK(cuMemAllocManaged(&others[1], MIB, CU_MEM_ATTACH_GLOBAL));
    OK(cuMemAllocAsync(&others[2], MIB, NULL));
    CUipcMemHandle handle;
    for (size_t i = 0; i < 3; i++) {
        assert_false(attribute(CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, others[i]));
        FAILS(INVALID_VALUE, cuIpcGetMemHandle(&handle, others[i]));
    }
    fill(others[1], MIB, 5);
    assert_int_equal(*(char *)others[1], 5);

    CUipcMemHandle interior;
    CUdeviceptr plain = device_filled(MIB, 0);
    OK(cuIpcGetMemHandle(&handle, plain));
    OK(cuIpcGetMemHandle(&interior, plain + 100));
    assert_memory_equal(&handle, &interior, sizeof handle);
    FAILS(INVALID_CONTEXT, cuIpcOpenMemHandle(&plain, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
}

static void vmm_enforces_its_sequence(void)
{
    start_cuda();
    CUmemAllocationProp properties = shareable();
    properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_NONE;
    CUmemGenericAllocationHandle handle;
    CUdeviceptr base;
    FAILS(INVALID_VALUE, cuMemCreate(&handle, MIB, &properties, 0));
    OK(cuMemCreate(&handle, 2 * CHUNK, &properties, 0));
    FAILS(INVALID_VALUE,
          cuMemExportToShareableHandle(&(int){0}, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0));
    OK(cuMemAddressReserve(&base, 2 * CHUNK, 0, 0, 0));
    FAILS(NOT_SUPPORTED, cuMemMap(base, CHUNK, CHUNK, handle, 0));
    OK(cuMemMap(base, 2 * CHUNK, 0, handle, 0));

    FAILS(INVALID_VALUE, cuMemcpyDtoH(&(char){0}, base, 1));
    grant(base, 2 * CHUNK, CU_MEM_ACCESS_FLAGS_PROT_READ);
    assert_int_equal(byte_at(base), 0xdb);
    FAILS(INVALID_VALUE, cuMemsetD8(base, 0, 1));
    FAILS(NOT_SUPPORTED, cuPointerSetAttribute(&(unsigned){1}, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, base));

    OK(cuMemRelease(handle));
    FAILS(INVALID_VALUE, cuMemRelease(handle));
    expect_violation("after its last cuMemRelease");
    FAILS(INVALID_VALUE, cuMemUnmap(base, CHUNK));
    FAILS(INVALID_VALUE, cuMemAddressFree(base, 2 * CHUNK));
    OK(cuMemUnmap(base, 2 * CHUNK));
    OK(cuMemAddressFree(base, 2 * CHUNK));
}

static void vmm_reports_one_chunk_and_copies_across_them(void)
{
    start_cuda();
    CUdeviceptr base = vmm_chunks(3, shareable());
    CUdeviceptr start;
    size_t size;
    OK(cuMemGetAddressRange(&start, &size, base + CHUNK + 5));
    assert_int_equal(start, base + CHUNK);
    assert_int_equal(size, CHUNK);
    assert_int_equal(attribute(CU_POINTER_ATTRIBUTE_RANGE_SIZE, start), 3 * CHUNK);

    char bytes[2];
    OK(cuMemcpyDtoH(bytes, start - 1, 2));
    assert_memory_equal(bytes, "\1\2", 2);
    OK(cuMemUnmap(start, CHUNK));
    FAILS(INVALID_VALUE, cuMemcpyDtoH(bytes, start - 1, 2));
}

static void host_registration_is_exclusive_and_has_an_alias(void)
{
    start_cuda();
    char *host = mmap(NULL, MIB, PROT_READ, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    FAILS(INVALID_VALUE, cuMemHostRegister(host, MIB, 0));
    assert_int_equal(mprotect(host, MIB, PROT_READ | PROT_WRITE), 0);
    OK(cuMemHostRegister(host, MIB, CU_MEMHOSTREGISTER_DEVICEMAP));
    FAILS(HOST_MEMORY_ALREADY_REGISTERED, cuMemHostRegister(host + 4096, 4096, 0));

    CUdeviceptr alias;
    OK(cuMemHostGetDevicePointer(&alias, host + 8, 0));
    FAILS(INVALID_VALUE, cuStreamWriteValue32(NULL, (uintptr_t)host, 9, 0));
    fill(alias, 1, 9);
    assert_int_equal(host[8], 9);

    FAILS(HOST_MEMORY_NOT_REGISTERED, cuMemHostUnregister(host + 8));
    munmap(host, MIB);
    OK(cuMemHostUnregister(host));
    expect_violation("unmapped before cuMemHostUnregister");
}

static void registration_serves_other_contexts_only_if_portable(void)
{
    start_cuda();
    static char host[2][4096];
    OK(cuMemHostRegister(host[0], 4096, CU_MEMHOSTREGISTER_PORTABLE));
    OK(cuMemHostRegister(host[1], 4096, 0));
    CUcontext other;
    OK(cuDevicePrimaryCtxRetain(&other, 1));
    OK(cuCtxPushCurrent(other));
    CUdeviceptr device = device_filled(1, 0);
    OK(cuMemcpyHtoDAsync(device, host[0], 1, NULL));
    OK(cuMemcpyHtoDAsync(device, host[1], 1, NULL));
    expect_violation("pageable");
}

const struct test_case memory_cases[] = {
    CASE(the_cpu_faults_on_device_pointers),
    CASE(small_allocations_share_a_block_and_keep_their_bounds),
    CASE(addresses_come_back_poisoned_with_a_new_id),
    CASE(memory_runs_out),
    CASE(unknown_pointers_fail_one_query_and_not_the_other),
    CASE(only_plain_allocations_have_ipc_handles),
    CASE(vmm_enforces_its_sequence),
    CASE(vmm_reports_one_chunk_and_copies_across_them),
    CASE(host_registration_is_exclusive_and_has_an_alias),
    CASE(registration_serves_other_contexts_only_if_portable),
    {0},
};
