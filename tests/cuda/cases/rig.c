#include "tests/cuda/cases/rig.h"

#include "tests/cuda/keeper.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>

const struct cuda_driver *cuda;
static int violations;

void set_switch(const char *name, const char *value)
{
    char variable[64];
    snprintf(variable, sizeof variable, "CUDA_DOUBLE_%s", name);
    assert_int_equal(setenv(variable, value, 1), 0);
}

void expect_violation(const char *text)
{
    char log[1024] = {0};
    assert_true(pread(violations, log, sizeof log - 1, 0) > 0);
    assert_non_null(strstr(log, "cuda double: VIOLATION"));
    assert_non_null(strstr(log, text));
    assert_int_equal(ftruncate(violations, 0), 0);
}

void expect_clean_exit(pid_t pid)
{
    int status;
    assert_int_equal(waitpid(pid, &status, 0), pid);
    assert_int_equal(status, 0);
}

static pid_t fork_bound(void)
{
    fflush(NULL);
    pid_t pid = fork();
    assert_true(pid >= 0);
    if (pid == 0)
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    return pid;
}

static void run_in_child(const struct test_case *test, int output)
{
    char path[32];
    dup2(output, STDERR_FILENO);
    setenv("CMOCKA_TEST_ABORT", "1", 1); /* a failure must not jump back into this copy of the runner */
    signal(SIGSEGV, SIG_DFL);
    unsetenv("CUDA_VISIBLE_DEVICES");
    violations = memfd_create("violations", 0);
    snprintf(path, sizeof path, "/proc/self/fd/%d", violations);
    set_switch("VIOLATIONS", path);
    set_switch("VISIBLE", "0,1");
    test->run();
    assert_int_equal(lseek(violations, 0, SEEK_END), 0);
    exit(0);
}

/* The child's stderr is shown only on failure, so that provoked violations stay out of the log. */
void run_case(void **state)
{
    int output = memfd_create("stderr", MFD_CLOEXEC);
    assert_true(output >= 0);
    pid_t pid = fork_bound();
    if (pid == 0)
        run_in_child(*state, output);

    int status;
    char text[8192] = {0};
    assert_int_equal(waitpid(pid, &status, 0), pid);
    if (status && pread(output, text, sizeof text - 1, 0) > 0)
        fprintf(stderr, "%s\n", text);
    close(output);
    assert_int_equal(status, 0);
}

CUcontext start_cuda(void)
{
    cuda = cuda_driver();
    if (!cuda)
        fail_msg("%s", cuda_driver_problem());
    CUcontext context;
    OK(cuDevicePrimaryCtxRetain(&context, 0));
    OK(cuCtxSetCurrent(context));
    return context;
}

struct peer start_peer(void (*run)(int link))
{
    int links[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, links), 0);
    pid_t pid = fork_bound();
    close(links[pid != 0]);
    if (pid == 0) {
        run(links[1]);
        exit(0);
    }
    return (struct peer){pid, links[0]};
}

void kill_peer(struct peer peer)
{
    int status;
    assert_int_equal(kill(peer.pid, SIGKILL), 0);
    assert_int_equal(waitpid(peer.pid, &status, 0), peer.pid);
    assert_int_equal(status, SIGKILL);
}

void tell(int link, const void *data, size_t size)
{
    assert_int_equal(send(link, data, size, MSG_NOSIGNAL), size);
}

void hear(int link, void *data, size_t size)
{
    assert_int_equal(recv(link, data, size, 0), size);
}

void tell_fd(int link, int fd)
{
    assert_true(double_send_fds(link, 0, &fd, 1));
    close(fd);
}

int hear_fd(int link)
{
    uint64_t word;
    int fd = -1;
    assert_int_equal(double_receive_fds(link, &word, &fd, 1), 0);
    return fd;
}

void fill(CUdeviceptr address, size_t size, uint8_t value)
{
    OK(cuMemsetD8(address, value, size));
    OK(cuStreamSynchronize(NULL));
}

CUdeviceptr device_filled(size_t size, uint8_t value)
{
    CUdeviceptr address;
    OK(cuMemAlloc(&address, size));
    fill(address, size, value);
    return address;
}

uint8_t byte_at(CUdeviceptr address)
{
    uint8_t byte;
    OK(cuMemcpyDtoH(&byte, address, 1));
    return byte;
}

void *pinned(size_t size)
{
    void *memory;
    OK(cuMemHostAlloc(&memory, size, CU_MEMHOSTALLOC_DEVICEMAP));
    return memset(memory, 0, size);
}

CUstream new_stream(unsigned flags)
{
    CUstream stream;
    OK(cuStreamCreate(&stream, flags));
    return stream;
}

CUmemAllocationProp shareable(void)
{
    return (CUmemAllocationProp){.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                 .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                 .location.type = CU_MEM_LOCATION_TYPE_DEVICE,
                                 .allocFlags.gpuDirectRDMACapable = 1};
}

void grant(CUdeviceptr address, size_t size, CUmemAccess_flags flags)
{
    CUmemAccessDesc access = {.location.type = CU_MEM_LOCATION_TYPE_DEVICE, .flags = flags};
    OK(cuMemSetAccess(address, size, &access, 1));
}

CUdeviceptr vmm_chunks(size_t count, CUmemAllocationProp properties)
{
    CUdeviceptr base;
    OK(cuMemAddressReserve(&base, count * CHUNK, 0, 0, 0));
    for (size_t i = 0; i < count; i++) {
        CUmemGenericAllocationHandle handle;
        OK(cuMemCreate(&handle, CHUNK, &properties, 0));
        OK(cuMemMap(base + i * CHUNK, CHUNK, 0, handle, 0));
        OK(cuMemRelease(handle));
        grant(base + i * CHUNK, CHUNK, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
        fill(base + i * CHUNK, CHUNK, (uint8_t)(i + 1));
    }
    return base;
}

volatile uint32_t *gate(CUstream stream)
{
    uint32_t *word = pinned(sizeof *word);
    OK(cuStreamWaitValue32(stream, (uintptr_t)word, 1, CU_STREAM_WAIT_VALUE_EQ));
    return word;
}
