/* What survives when an exporter frees or dies, and when an importer faults? */
#include "tests/gpu/probes/probe.h"

#include <stdio.h>
#include <unistd.h>

#define SIZE (256 * MIB)
#define COPYING_TIME (500 * MILLISECOND)

enum ending { FREES, EXITS, IS_KILLED };
static const char *const ending_names[] = {"frees", "exits", "is killed"};

static CUstream copies;

static void start_copies(struct box *box)
{
    import_memory(box);
    must(box->result, box->label);
    void *host = new_pinned(box->size);
    copies = new_stream();
    uint64_t start = clock_now();
    MUST(cuMemcpyDtoH(host, box->address, box->size));
    uint64_t count = MIN(COPYING_TIME / (clock_now() - start + 1) + 2, 500);
    for (uint64_t i = 0; i < count; i++)
        MUST(cuMemcpyDtoHAsync(host, box->address, box->size, copies));
}

static void finish_copies(struct box *box)
{
    bool running = cuda->cuStreamQuery(copies) == CUDA_ERROR_NOT_READY;
    printf("%s: copies %s by then: %s\n", box->label, running ? "still running" : "over",
           cuda_error_name(cuda->cuStreamSynchronize(copies)));
    printf("%s: the mapping afterwards: %s\n", box->label, read_back(box->address, box->size));
}

static long long free_mib(struct worker observer)
{
    struct box box = new_box(LEGACY, 0, "free memory");
    usleep(200000); /* the driver may reclaim in the background */
    worker_run(observer, free_bytes, &box);
    return (long long)(box.value / MIB);
}

static void end_exporter(struct worker exporter, enum ending ending, struct box box)
{
    box.fd = -1;
    if (ending == EXITS) {
        worker_stop(exporter);
    } else if (ending == IS_KILLED) {
        worker_kill(exporter);
    } else {
        worker_run(exporter, free_export, &box);
        printf("%s: freeing %s\n", box.label, box.result ? "fails" : "returns success");
    }
}

static void try_ending(struct worker observer, enum memory_kind kind, enum ending ending)
{
    struct worker exporter = worker_start();
    struct worker importer = worker_start();
    struct box exported = new_box(kind, SIZE, "%s, exporter %s", kind_name(kind), ending_names[ending]);
    worker_run(exporter, export_memory, &exported);
    struct box late = new_box(kind, SIZE, "%s: a new import", exported.label);
    late.handle = exported.handle;
    late.fd = kind == VMM ? dup(exported.fd) : -1;

    struct box imported = exported;
    worker_run(importer, start_copies, &imported);
    end_exporter(exporter, ending, exported);
    worker_run(importer, finish_copies, &imported);
    struct worker latecomer = worker_start();
    worker_run(latecomer, report_import, &late);
    worker_stop(latecomer);

    long long before = free_mib(observer);
    worker_run(importer, close_import, &imported);
    printf("%s: closing the import %s, and returns %lld of %d MiB to the GPU\n", imported.label,
           imported.result ? "fails" : "works", free_mib(observer) - before, (int)(SIZE / MIB));
    worker_stop(importer);
    if (ending == FREES)
        worker_stop(exporter);
}

void probe_exporter_end(void)
{
    struct worker observer = worker_start();
    for (enum memory_kind kind = LEGACY; kind <= VMM; kind++)
        for (enum ending ending = FREES; ending <= IS_KILLED; ending++)
            try_ending(observer, kind, ending);
    worker_stop(observer);
}

/* Leaves the second GPU's context, if any, below the first's on the stack. Returns memory of it, or 0. */
static CUdeviceptr prepare_second_gpu(void)
{
    int count;
    CUcontext first;
    CUcontext second;
    MUST(cuDeviceGetCount(&count));
    if (count < 2)
        return 0;
    MUST(cuCtxGetCurrent(&first));
    MUST(cuDevicePrimaryCtxRetain(&second, 1));
    MUST(cuCtxSetCurrent(second));
    CUdeviceptr memory = new_legacy(CHUNK);
    MUST(cuCtxPushCurrent(first));
    return memory;
}

static void import_and_fault(struct box *box)
{
    import_memory(box);
    must(box->result, box->label);
    CUdeviceptr elsewhere = prepare_second_gpu();
    box->value = kernels() != NULL;
    if (!box->value) {
        puts(NO_KERNELS);
        return;
    }
    MUST(cuLaunchKernel(kernels()->fault, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL));
    printf("the faulting kernel: %s\n", cuda_error_name(cuda->cuCtxSynchronize()));
    printf("its context afterwards: %s\n", read_back(box->address, box->size));
    cuda->cuCtxPopCurrent(&(CUcontext){NULL});
    printf("its process's context on another GPU: %s\n",
           elsewhere ? read_back(elsewhere, CHUNK) : "not answered: there is only one GPU");
}

static void read_own(struct box *box)
{
    printf("the process whose memory it had imported: %s\n", read_back(box->address, box->size));
}

void probe_fault(void)
{
    struct worker client = worker_start();
    struct worker daemon = worker_start();
    struct box exported = new_box(LEGACY, CHUNK, "an import by a new process");
    worker_run(client, export_memory, &exported);
    struct box imported = exported;
    worker_run(daemon, import_and_fault, &imported);
    if (imported.value)
        worker_run(client, read_own, &exported);
    worker_stop(daemon);
    if (imported.value) {
        daemon = worker_start();
        worker_run(daemon, report_import, &exported);
        worker_stop(daemon);
    }
    worker_stop(client);
}
