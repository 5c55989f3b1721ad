/* The library's queue of GPU work, and GPU memory that ranks open among themselves. */
#include "tests/system/gpu_cases.h"

#ifdef HAVE_CUDA
#include <sys/mman.h>
#include <sys/syscall.h>

#include "gpu-agent/work.h"

#define SIZE (64 * KIB)

static struct failure failure;

static void free_work(void *work)
{
    gpu_work_free(work);
}

static void free_memory(void *memory)
{
    gpu_memory_delete(memory);
}

static uint8_t *filled(enum memory kind, uint64_t seed)
{
    uint8_t *address, *bytes = scoped_alloc(SIZE);
    cleanup_add(free_memory, gpu_memory_new(kind, SIZE, &address));
    pattern_fill(bytes, SIZE, seed, 0);
    gpu_memory_copy(address, bytes, SIZE);
    return address;
}

static struct gpu_work *work_for(const void *address)
{
    struct gpu_pointer pointer;
    struct gpu_work *work;
    must(gpu_pointer_query(address, &pointer, &failure));
    must(gpu_work_new(&pointer, &work, &failure));
    require(gpu_work_serves(work, &pointer));
    return cleanup_add(free_work, work);
}

static int finish(struct gpu_work *work)
{
    uint64_t mark;
    int status = gpu_work_mark(work, &mark, &failure);
    wait_until(status < 0 || (status = gpu_work_reached(work, mark, &failure)));
    return status;
}

static void expect_on_gpu(const void *address, uint64_t seed)
{
    uint8_t *bytes = scoped_alloc(SIZE);
    gpu_memory_copy(bytes, address, SIZE);
    require(pattern_match(bytes, SIZE, seed, 0) == SIZE);
}

static void ask_before_and_after_cuda_starts(struct child *parent, const void *argument)
{
    (void)parent, (void)argument;
    struct gpu_pointer host = {0}, first, second;
    must(gpu_pointer_query(&host, &host, &failure));
    require(!host.on_gpu && !cuda_driver_in_process());
    must(gpu_pointer_query(filled(MEMORY_GPU_INTERIOR, 1), &first, &failure));
    must(gpu_pointer_query(filled(MEMORY_MANAGED, 1), &second, &failure));
    must(gpu_pointer_query(&host, &host, &failure));
    require(!host.on_gpu && first.on_gpu && second.on_gpu && first.buffer_id != second.buffer_id);
}

static void pointers_are_told_apart(void)
{
    need_gpu();
    child_finish(child_start(ask_before_and_after_cuda_starts, "", 1, NULL));
}

static void work_runs_in_order_and_makes_room_by_itself(void)
{
    need_gpu();
    uint8_t *gpu = filled(MEMORY_GPU_INTERIOR, 0),
            *host = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    struct gpu_work *work = work_for(gpu);
    void *ones;
    must(gpu_work_pin(work, memset(host, 1, SIZE), SIZE, &ones, &failure));
    struct reduction add = {.type = REDUCE_UINT8,
                            .input_count = 2,
                            .output_count = 1,
                            .count = 40,
                            .inputs = {gpu, ones},
                            .outputs = {gpu}};
    for (unsigned i = 0; i < 2 * GPU_WORK_DEPTH + 3; i++) {
        wait_until(gpu_work_room(work));
        must(gpu_work_reduce(work, &add, &failure));
    }
    wait_until(gpu_work_room(work));
    must(gpu_work_copy(work, host, gpu, SIZE, &failure));
    must(finish(work));
    require(host[0] == 3 && host[39] == 3 && host[40] == 0);
    gpu_work_unpin(work, host);
    munmap(host, SIZE);
}

static void fault_in_the_second_copy(struct child *parent, const void *argument)
{
    (void)parent, (void)argument;
    uint8_t *gpu;
    cleanup_add(free_memory, gpu_memory_new(MEMORY_GPU_INTERIOR, SIZE, &gpu));
    struct gpu_work *work = work_for(gpu);
    must(gpu_work_copy(work, gpu, gpu + 8, 8, &failure));
    must(finish(work));
    must(gpu_work_copy(work, gpu, gpu + 8, 8, &failure));
    must_fail(EIO, finish(work));
    expect_text(failure.text, "CUDA_ERROR_ILLEGAL_ADDRESS");
    _exit(0);
}

static void a_fault_is_reported(void)
{
    need_double();
    child_finish(child_start(fault_in_the_second_copy, "", 1, WORDS("CUDA_DOUBLE_FAULT_AFTER=2")));
}

struct offered {
    struct gpu_export export;
    int fds[GPU_EXPORT_CHUNKS_MAX];
    uint64_t offset;
};

static struct offered offer(uint8_t *address)
{
    struct offered offered = {0};
    must(gpu_export_make(address, SIZE, &offered.export, offered.fds, &failure));
    offered.offset = (uintptr_t)address - offered.export.base;
    return offered;
}

static void read_and_overwrite(struct offered offered)
{
    uint8_t *own = filled(MEMORY_GPU_INTERIOR, 0), *next = filled(MEMORY_GPU_INTERIOR, 2), *base;
    struct gpu_work *work = work_for(own);
    struct gpu_import *import;
    offered.export.size += 64 * MIB;
    must_fail(EOPNOTSUPP,
              gpu_import_open(work, &offered.export, offered.fds, &import, (void **)&base, &failure));
    offered.export.size -= 64 * MIB;
    must(gpu_import_open(work, &offered.export, offered.fds, &import, (void **)&base, &failure));
    struct reduction read = {.type = REDUCE_UINT8,
                             .input_count = 1,
                             .output_count = 1,
                             .count = SIZE,
                             .inputs = {base + offered.offset},
                             .outputs = {own}};
    must(gpu_work_reduce(work, &read, &failure));
    must(gpu_work_copy(work, base + offered.offset, next, SIZE, &failure));
    must(finish(work));
    gpu_import_close(import);
    for (size_t i = 0; i < offered.export.chunk_count; i++)
        close(offered.fds[i]);
    expect_on_gpu(own, 1);
}

static void export_and_wait(struct child *parent, const void *kind)
{
    uint8_t *address = filled(*(const enum memory *)kind, 1);
    struct offered offered = offer(address);
    child_send(parent, &offered, sizeof(offered));
    child_hear(parent);
    expect_on_gpu(address, 2);
}

static void memory_opens_in_another_process_and_in_its_own(const void *kind)
{
    need_gpu();
    struct child *child = child_start(export_and_wait, kind, sizeof(enum memory), NULL);
    struct offered offered;
    child_receive(child, &offered, sizeof(offered));
    int process = (int)must_sys(syscall(SYS_pidfd_open, child->pid, 0));
    for (size_t i = 0; i < offered.export.chunk_count; i++)
        offered.fds[i] = (int)must_sys(syscall(SYS_pidfd_getfd, process, offered.fds[i], 0));
    close(process);
    read_and_overwrite(offered);
    child_tell(child, 0);
    child_finish(child);

    uint8_t *address = filled(*(const enum memory *)kind, 1);
    read_and_overwrite(offer(address));
    expect_on_gpu(address, 2);
}

static void what_cannot_be_exported_says_why(void)
{
    need_gpu();
    struct gpu_export export;
    must_fail(EOPNOTSUPP, gpu_export_make(filled(MEMORY_MANAGED, 1), SIZE, &export, NULL, &failure));
    expect_text(failure.text, "managed memory");
    must_fail(EOPNOTSUPP, gpu_export_make(filled(MEMORY_GPU_VMM, 1), SIZE, &export, NULL, &failure));
    must_fail(EOPNOTSUPP, gpu_export_make(&export, 8, &export, NULL, &failure));
}

int main(int argc, char **argv)
{
    static const enum memory plain = MEMORY_GPU_INTERIOR, vmm = MEMORY_GPU_VMM;
    const struct test_case cases[] = {
        CASE(pointers_are_told_apart),
        CASE(work_runs_in_order_and_makes_room_by_itself),
        CASE(a_fault_is_reported),
        CASE_IN(memory_opens_in_another_process_and_in_its_own, plain),
        CASE_IN(memory_opens_in_another_process_and_in_its_own, vmm),
        CASE(what_cannot_be_exported_says_why),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}

#endif
