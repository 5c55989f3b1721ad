/* What do a context and many imports cost, and what does the device say about ordering? */
#include "tests/gpu/probes/probe.h"

#include <stdio.h>

#define CHUNKS 512
#define SHOW(name) printf(#name ": %d\n", device_attribute(CU_DEVICE_ATTRIBUTE_##name))

static void describe_device(struct box *box)
{
    char name[128];
    (void)box;
    MUST(cuDeviceGetName(name, sizeof name, 0));
    printf("device: %s, driver for CUDA %d\n", name, cuda->version);
    SHOW(COMPUTE_CAPABILITY_MAJOR);
    SHOW(COMPUTE_MODE);
    SHOW(ASYNC_ENGINE_COUNT);
    SHOW(GPU_DIRECT_RDMA_SUPPORTED);
    SHOW(GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
    SHOW(GPU_DIRECT_RDMA_WRITES_ORDERING);
    SHOW(GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS);
    SHOW(CAN_FLUSH_REMOTE_WRITES);
    SHOW(CAN_USE_64_BIT_STREAM_MEM_OPS);
    SHOW(CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM);
    SHOW(HOST_NATIVE_ATOMIC_SUPPORTED);
    printf("loading, cuInit and a context: %.1f ms\n", (double)start_up_nanoseconds / MILLISECOND);
}

static void timed_import(struct box *box)
{
    uint64_t start = clock_now();
    import_memory(box);
    box->value = clock_now() - start;
    must(box->result, box->label);
}

static void time_imports(struct worker owner, struct worker importer, enum memory_kind kind)
{
    uint64_t total = 0;
    for (int i = 0; i < CHUNKS; i++) {
        struct box box = new_box(kind, CHUNK, "importing chunk %d by %s", i, kind_name(kind));
        worker_run(owner, export_memory, &box);
        worker_run(importer, timed_import, &box);
        total += box.value;
    }
    printf("importing %d chunks of 2 MiB one by one, %s: %.1f ms\n", CHUNKS, kind_name(kind),
           (double)total / MILLISECOND);
}

void probe_costs(void)
{
    struct box before = new_box(LEGACY, 0, "free memory");
    struct box after = before;
    struct worker owner = worker_start();
    worker_run(owner, free_bytes, &before);
    struct worker importer = worker_start();
    worker_run(owner, free_bytes, &after);
    worker_run(importer, describe_device, &after);
    printf("GPU memory taken by a second process's context: %lld MiB\n",
           (long long)(before.value - after.value) / (long long)MIB);
    time_imports(owner, importer, VMM);
    time_imports(owner, importer, LEGACY);
    worker_stop(importer);
    worker_stop(owner);
}
