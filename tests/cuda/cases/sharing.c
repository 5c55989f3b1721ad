/* Memory shared between processes: legacy IPC, VMM fds and dma-bufs. */
#include "tests/cuda/cases/rig.h"
#include "tests/cuda/dmabuf.h"

#include <signal.h>
#include <stdlib.h>

#define LAZY CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
#define POSIX_FD CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
#define DMA_BUF CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD

/* Exports 100 bytes of 7 from inside a block. At the first word it frees them, if they are 8 by then. */
static void export_ipc(int link)
{
    start_cuda();
    device_filled(1, 1);
    CUdeviceptr address = device_filled(100, 7);
    CUipcMemHandle handle;
    OK(cuIpcGetMemHandle(&handle, address));
    tell(link, &handle, sizeof handle);
    hear(link, &(char){0}, 1);
    assert_int_equal(byte_at(address + 99), 8);
    OK(cuMemFree(address));
    tell(link, "", 1);
    pause();
}

static struct peer start_ipc(CUipcMemHandle *handle, const char *name, const char *value)
{
    struct peer exporter = start_peer(export_ipc);
    hear(exporter.link, handle, sizeof *handle);
    if (name)
        set_switch(name, value);
    start_cuda();
    return exporter;
}

static void have_it_freed(struct peer exporter)
{
    tell(exporter.link, "", 1);
    hear(exporter.link, &(char){0}, 1);
}

static void ipc_shares_bytes_and_counts_opens(void)
{
    CUipcMemHandle handle;
    struct peer exporter = start_ipc(&handle, "VISIBLE", "1,0");
    CUdeviceptr address;
    CUdeviceptr again;
    FAILS(PEER_ACCESS_UNSUPPORTED, cuIpcOpenMemHandle(&address, handle, 0));
    kill(exporter.pid, SIGSTOP);
    OK(cuIpcOpenMemHandle(&address, handle, LAZY));
    OK(cuIpcOpenMemHandle(&again, handle, LAZY));
    kill(exporter.pid, SIGCONT);
    assert_int_equal(again, address);
    OK(cuIpcCloseMemHandle(address));
    assert_int_equal(byte_at(address), 7);
    FAILS(INVALID_VALUE, cuMemsetD8(address, 8, 101));
    fill(address, 100, 8);

    FAILS(INVALID_VALUE, cuIpcGetMemHandle(&(CUipcMemHandle){0}, address));
    FAILS(INVALID_VALUE, cuMemGetHandleForAddressRange(&(int){0}, address & ~4095ULL, 4096, DMA_BUF, 0));
    FAILS(INVALID_VALUE, cuMemFree(address));
    OK(cuIpcCloseMemHandle(address));
    FAILS(INVALID_VALUE, cuIpcCloseMemHandle(address));
    have_it_freed(exporter);
    FAILS(INVALID_HANDLE, cuIpcOpenMemHandle(&address, handle, LAZY));
}

static void freeing_before_the_importer_closes_is_a_violation(void)
{
    CUipcMemHandle handle;
    struct peer exporter = start_ipc(&handle, NULL, NULL);
    CUdeviceptr address;
    OK(cuIpcOpenMemHandle(&address, handle, LAZY));
    fill(address, 100, 8);
    have_it_freed(exporter);
    expect_violation("freed before its importer");
}

static void imports_survive_the_exporter_but_handles_do_not(void)
{
    CUipcMemHandle handle;
    struct peer exporter = start_ipc(&handle, NULL, NULL);
    CUdeviceptr address;
    OK(cuIpcOpenMemHandle(&address, handle, LAZY));
    kill_peer(exporter);
    assert_int_equal(byte_at(address), 7);
    FAILS(INVALID_HANDLE, cuIpcOpenMemHandle(&address, handle, LAZY));
}

static void imports_can_fault_once_the_exporter_is_dead(void)
{
    CUipcMemHandle handle;
    struct peer exporter = start_ipc(&handle, "ORPHANS_FAULT", "1");
    CUdeviceptr address;
    OK(cuIpcOpenMemHandle(&address, handle, LAZY));
    assert_int_equal(byte_at(address), 7);
    kill_peer(exporter);
    FAILS(ILLEGAL_ADDRESS, cuMemcpyDtoH(&(char){0}, address, 1));
}

static void hidden_gpus_and_damaged_handles_do_not_open(void)
{
    CUipcMemHandle handle;
    CUdeviceptr address;
    start_ipc(&handle, "VISIBLE", "1");
    FAILS(INVALID_DEVICE, cuIpcOpenMemHandle(&address, handle, LAZY));
    handle.reserved[20] ^= 1;
    FAILS(INVALID_VALUE, cuIpcOpenMemHandle(&address, handle, LAZY));
}

static void ipc_can_be_refused(void)
{
    CUipcMemHandle handle;
    start_ipc(&handle, "IPC", "0");
    FAILS(INVALID_HANDLE, cuIpcOpenMemHandle(&(CUdeviceptr){0}, handle, LAZY));
}

static void ipc_for_any_user_goes_through_the_keeper(void)
{
    set_switch("IPC_ANY_USER", "1");
    ipc_shares_bytes_and_counts_opens();
}

static void export_vmm(int link)
{
    start_cuda();
    CUmemGenericAllocationHandle handle;
    int fd;
    OK(cuMemRetainAllocationHandle(&handle, (void *)(vmm_chunks(2, shareable()) + CHUNK)));
    OK(cuMemExportToShareableHandle(&fd, handle, POSIX_FD, 0));
    tell_fd(link, fd);
    pause();
}

static void a_vmm_fd_outlives_its_exporter(void)
{
    struct peer exporter = start_peer(export_vmm);
    int fd = hear_fd(exporter.link);
    kill_peer(exporter);
    set_switch("VISIBLE", "1,0");
    start_cuda();

    CUmemGenericAllocationHandle handle;
    CUmemAllocationProp properties;
    CUdeviceptr base;
    FAILS(INVALID_VALUE, cuMemImportFromShareableHandle(&handle, &fd, POSIX_FD));
    OK(cuMemImportFromShareableHandle(&handle, (void *)(uintptr_t)fd, POSIX_FD));
    close(fd);
    OK(cuMemGetAllocationPropertiesFromHandle(&properties, handle));
    assert_int_equal(properties.location.id, 1);
    OK(cuMemAddressReserve(&base, CHUNK, 0, 0, 0));
    OK(cuMemMap(base, CHUNK, 0, handle, 0));
    OK(cuMemRelease(handle));
    grant(base, CHUNK, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    assert_int_equal(byte_at(base + CHUNK - 1), 2);
    FAILS(INVALID_VALUE, cuMemGetHandleForAddressRange(&fd, base, CHUNK, DMA_BUF, 0));
}

static int dmabuf_of(CUdeviceptr address, size_t size)
{
    int fd;
    OK(cuMemGetHandleForAddressRange(&fd, address, size, DMA_BUF, 0));
    return fd;
}

static char *mapped(int fd, uint64_t offset, size_t length)
{
    void *address = NULL;
    assert_int_equal(double_dmabuf_map(fd, offset, length, &address), 0);
    if (!address)
        abort();
    return address;
}

static void export_dmabuf(int link)
{
    start_cuda();
    tell_fd(link, dmabuf_of(vmm_chunks(3, shareable()) + MIB, 2 * CHUNK));
    pause();
}

static void a_dmabuf_spans_chunks_and_outlives_its_exporter(void)
{
    struct peer exporter = start_peer(export_dmabuf);
    int fd = hear_fd(exporter.link);
    kill_peer(exporter);
    assert_true(double_dmabuf_is(fd));
    assert_int_equal(lseek(fd, 0, SEEK_END), 2 * CHUNK);
    assert_int_equal(double_dmabuf_map(fd, 1, 2 * CHUNK, &(void *){NULL}), -EINVAL);

    struct double_dmabuf dmabuf;
    assert_true(double_dmabuf_read(fd, &dmabuf));
    char *bytes = mapped(fd, MIB - 1, CHUNK + 2);
    close(fd);
    assert_memory_equal(bytes, "\1\2", 2);
    assert_memory_equal(bytes + CHUNK, "\2\3", 2);
    double_dmabuf_unmap(bytes, CHUNK + 2);

    /* The keeper's name comes free only when it has gone. */
    struct sockaddr_un address = double_keeper_address(dmabuf.keeper);
    int probe = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    while (bind(probe, (struct sockaddr *)&address, sizeof address)) {
        assert_int_equal(errno, EADDRINUSE);
        usleep(1000);
    }
}

static void a_dmabuf_is_the_memory_itself_and_keeps_it(void)
{
    start_cuda();
    device_filled(5000, 1);
    CUdeviceptr address = device_filled(9000, 2);
    CUdeviceptr page = address & ~4095ULL;
    int fd = dmabuf_of(page, 3 * 4096);
    *mapped(fd, address - page + 10, 1) = 3;
    assert_int_equal(byte_at(address + 10), 3);
    OK(cuMemFree(address));
    device_filled(9000, 4);
    assert_int_equal(*mapped(fd, address - page, 1), 2);
    FAILS(INVALID_VALUE, cuMemImportFromShareableHandle(&(CUmemGenericAllocationHandle){0},
                                                        (void *)(uintptr_t)fd, POSIX_FD));
}

static void dmabuf_export_checks_its_range(void)
{
    start_cuda();
    int fd;
    CUdeviceptr plain = device_filled(MIB, 0);
    FAILS(INVALID_VALUE, cuMemGetHandleForAddressRange(&fd, plain + 512, 4096, DMA_BUF, 0));
    FAILS(INVALID_VALUE, cuMemGetHandleForAddressRange(&fd, plain, 100, DMA_BUF, 0));
    FAILS(INVALID_VALUE, cuMemGetHandleForAddressRange(&fd, plain, MIB + 4096, DMA_BUF, 0));
    FAILS(NOT_SUPPORTED, cuMemGetHandleForAddressRange(&fd, plain, MIB, DMA_BUF, 1));

    CUmemAllocationProp properties = shareable();
    CUdeviceptr holed = vmm_chunks(3, properties);
    OK(cuMemUnmap(holed + CHUNK, CHUNK));
    FAILS(INVALID_VALUE, cuMemGetHandleForAddressRange(&fd, holed, 3 * CHUNK, DMA_BUF, 0));
    properties.allocFlags.gpuDirectRDMACapable = 0;
    CUdeviceptr incapable = vmm_chunks(1, properties);
    FAILS(INVALID_VALUE, cuMemGetHandleForAddressRange(&fd, incapable, CHUNK, DMA_BUF, 0));
}

static void dmabufs_use_bar1_while_open_or_mapped(void)
{
    set_switch("BAR1_MIB", "3");
    start_cuda();
    CUdeviceptr address = device_filled(CHUNK, 0);
    int fd = dmabuf_of(address, CHUNK);
    char *bytes = mapped(fd, 0, 1);
    close(fd);
    FAILS(OUT_OF_MEMORY, cuMemGetHandleForAddressRange(&fd, address, CHUNK, DMA_BUF, 0));
    double_dmabuf_unmap(bytes, 1);
    dmabuf_of(address, CHUNK);
}

const struct test_case sharing_cases[] = {
    CASE(ipc_shares_bytes_and_counts_opens),
    CASE(freeing_before_the_importer_closes_is_a_violation),
    CASE(imports_survive_the_exporter_but_handles_do_not),
    CASE(imports_can_fault_once_the_exporter_is_dead),
    CASE(hidden_gpus_and_damaged_handles_do_not_open),
    CASE(ipc_can_be_refused),
    CASE(ipc_for_any_user_goes_through_the_keeper),
    CASE(a_vmm_fd_outlives_its_exporter),
    CASE(a_dmabuf_spans_chunks_and_outlives_its_exporter),
    CASE(a_dmabuf_is_the_memory_itself_and_keeps_it),
    CASE(dmabuf_export_checks_its_range),
    CASE(dmabufs_use_bar1_while_open_or_mapped),
    {0},
};
