/* How long does one process's GPU work take while another keeps the GPU busy, or waits in a stream? */
#include "tests/gpu/probes/probe.h"

#include <stdio.h>
#include <unistd.h>

#define SAMPLES 15
#define LARGEST (4 * MIB)
#define SIBLINGS 40 /* more than the 32 hardware queues that a context can have */

enum activity { IDLE, SPINNING, COMPUTING, WAITING };
static const char *const activity_names[] = {"idle", "spinning", "computing", "in a stream wait"};

enum operation { UPLOAD, DOWNLOAD, DEVICE_COPY, MEMSET, COPY_2D, EVENT, WRITE_VALUE, KERNEL };
static const char *const operation_names[] = {"HtoD",    "DtoH",  "DtoD",        "memset",
                                              "2D DtoD", "event", "write value", "kernel"};

/* Each worker's own. */
static struct {
    CUstream stream;
    CUevent event;
    CUdeviceptr device;
    uint32_t *host; /* the first word also stops the client's activity */
} own;

static void prepare(void)
{
    if (own.stream)
        return;
    own.stream = new_stream();
    own.device = new_legacy(4 * LARGEST);
    own.host = new_pinned(LARGEST);
    MUST(cuEventCreate(&own.event, CU_EVENT_DISABLE_TIMING));
}

static void launch_spin(CUdeviceptr stop, uint64_t nanoseconds, unsigned blocks, unsigned threads)
{
    MUST(cuLaunchKernel(kernels()->spin, blocks, 1, 1, threads, 1, 1, 0, own.stream,
                        (void *[]){&stop, &nanoseconds}, NULL));
}

/* Kernels on every SM. They poll device memory, so that PCIe stays free for the copies being timed. */
static void launch_computation(void)
{
    unsigned blocks = (unsigned)device_attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
    MUST(cuMemsetD8Async(own.device, 0, sizeof(uint32_t), own.stream));
    for (int i = 0; i < 500; i++)
        launch_spin(own.device, 10 * MILLISECOND, blocks, 1024);
}

/* value: the activity -> result */
static void start_activity(struct box *box)
{
    prepare();
    *own.host = 0;
    box->result = CUDA_SUCCESS;
    if (box->value == WAITING)
        MUST(cuStreamWaitValue32(own.stream, device_alias(own.host), 1, CU_STREAM_WAIT_VALUE_EQ));
    else if (box->value != IDLE && !kernels())
        box->result = CUDA_ERROR_NOT_SUPPORTED;
    else if (box->value == SPINNING)
        launch_spin(device_alias(own.host), 20 * SECOND, 1, 1);
    else if (box->value == COMPUTING)
        launch_computation();
    cuda->cuStreamQuery(own.stream); /* pushes it to the GPU */
}

static void stop_activity(struct box *box)
{
    if (box->value != IDLE && cuda->cuStreamQuery(own.stream) != CUDA_ERROR_NOT_READY)
        printf("%s: the client finished early, so the last figures are of an idle GPU\n", box->label);
    __atomic_store_n(own.host, 1, __ATOMIC_RELEASE);
    MUST(cuStreamSynchronize(own.stream));
}

static void copy_2d(size_t size)
{
    size_t width = MIN(size, 256);
    CUDA_MEMCPY2D copy = {.srcMemoryType = CU_MEMORYTYPE_DEVICE,
                          .srcDevice = own.device,
                          .srcPitch = 512,
                          .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                          .dstDevice = own.device + 2 * LARGEST,
                          .dstPitch = 512,
                          .WidthInBytes = width,
                          .Height = size / width};
    MUST(cuMemcpy2DAsync(&copy, own.stream));
}

static void submit(enum operation operation, size_t size)
{
    switch (operation) {
    case UPLOAD:
        MUST(cuMemcpyHtoDAsync(own.device, own.host, size, own.stream));
        break;
    case DOWNLOAD:
        MUST(cuMemcpyDtoHAsync(own.host, own.device, size, own.stream));
        break;
    case DEVICE_COPY:
        MUST(cuMemcpyDtoDAsync(own.device + LARGEST, own.device, size, own.stream));
        break;
    case MEMSET:
        MUST(cuMemsetD8Async(own.device, 0, size, own.stream));
        break;
    case COPY_2D:
        copy_2d(size);
        break;
    case EVENT:
        MUST(cuEventRecord(own.event, own.stream));
        MUST(cuEventSynchronize(own.event));
        break;
    case WRITE_VALUE:
        MUST(cuStreamWriteValue32(own.stream, device_alias(own.host), 1, 0));
        break;
    case KERNEL:
        launch_spin(own.device, 0, 1, 1);
        break;
    }
}

static double time_operation(enum operation operation, size_t size)
{
    uint64_t times[SAMPLES];
    for (size_t i = 0; i < SAMPLES; i++) {
        usleep(3000); /* lets the GPU go back to the client */
        uint64_t start = clock_now();
        submit(operation, size);
        MUST(cuStreamSynchronize(own.stream));
        times[i] = clock_now() - start;
    }
    return median_us(times, SAMPLES);
}

static void report_operation(const char *label, enum operation operation)
{
    printf("%s, %s: ", label, operation_names[operation]);
    if (operation == KERNEL && !kernels())
        puts(NO_KERNELS);
    else if (operation >= EVENT)
        printf("%.1f us\n", time_operation(operation, 0));
    else
        printf("8 B %.1f us, 64 KiB %.1f us, 4 MiB %.1f us\n", time_operation(operation, 8),
               time_operation(operation, 64 * KIB), time_operation(operation, LARGEST));
}

static void warm_up(struct box *box)
{
    (void)box;
    prepare();
    kernels();
}

static void time_everything(struct box *box)
{
    for (enum operation operation = UPLOAD; operation <= KERNEL; operation++)
        report_operation(box->label, operation);
}

static void time_kernel(struct box *box)
{
    report_operation(box->label, KERNEL);
}

static void measure_during(struct worker client, enum activity activity, struct worker other, step *measure)
{
    struct box box = new_box(LEGACY, 0, "client %s", activity_names[activity]);
    box.value = activity;
    worker_run(other, warm_up, &box);
    worker_run(client, start_activity, &box);
    if (box.result) {
        printf("%s: " NO_KERNELS "\n", box.label);
        return;
    }
    worker_run(other, measure, &box);
    worker_run(client, stop_activity, &box);
}

void probe_latency(void)
{
    struct worker client = worker_start();
    struct worker daemon = worker_start();
    printf("another process's time from submission to completion, median of %d\n", SAMPLES);
    for (enum activity activity = IDLE; activity <= WAITING; activity++)
        measure_during(client, activity, daemon, time_everything);
    worker_stop(daemon);
    worker_stop(client);
}

static void count_stalled_siblings(struct box *box)
{
    CUstream siblings[SIBLINGS];
    prepare();
    for (size_t i = 0; i < SIBLINGS; i++)
        siblings[i] = new_stream();
    box->value = WAITING;
    start_activity(box);
    for (size_t i = 0; i < SIBLINGS; i++)
        MUST(cuMemcpyDtoHAsync(own.host + 1 + i, own.device, sizeof *own.host, siblings[i]));

    int stalled = SIBLINGS;
    for (uint64_t start = clock_now(); stalled && clock_now() - start < SECOND; usleep(1000)) {
        stalled = 0;
        for (size_t i = 0; i < SIBLINGS; i++)
            stalled += cuda->cuStreamQuery(siblings[i]) != CUDA_SUCCESS;
    }
    printf("sibling streams whose copy a blocked stream wait stalls for 1 s: %d of %d\n", stalled, SIBLINGS);
    stop_activity(box);
    MUST(cuCtxSynchronize());
}

void probe_stream_wait(void)
{
    struct worker client = worker_start();
    struct worker daemon = worker_start();
    puts("a stream wait uses up its time slice if it delays another process's kernel as spinning does");
    measure_during(client, IDLE, daemon, time_kernel);
    measure_during(client, WAITING, daemon, time_kernel);
    measure_during(client, SPINNING, daemon, time_kernel);
    struct box box = new_box(LEGACY, 0, "siblings");
    worker_run(client, count_stalled_siblings, &box);
    worker_stop(daemon);
    worker_stop(client);
}
