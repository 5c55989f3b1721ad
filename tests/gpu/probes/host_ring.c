/* Can two processes register one memfd, and how fast do one's CPU and the other's GPU talk through it? */
#include "tests/gpu/probes/probe.h"

#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define ROUNDS 201 /* twice this many operations must fit a stream's queue */

static struct ring {
    _Alignas(128) volatile uint32_t ping;
    _Alignas(128) volatile uint32_t pong;
} * ring;

static void register_ring(struct box *box)
{
    ring = mmap(NULL, box->size, PROT_READ | PROT_WRITE, MAP_SHARED, box->fd, 0);
    if (ring == MAP_FAILED) {
        printf("%s: not answered: mmap: %s\n", box->label, strerror(errno));
        box->result = CUDA_ERROR_OPERATING_SYSTEM;
        return;
    }
    box->result =
        cuda->cuMemHostRegister(ring, box->size, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
    printf("%s, registration %d: %s\n", box->label, (int)++box->value,
           box->result ? cuda_error_name(box->result) : "works");
}

static void echo_by_stream(struct box *box)
{
    CUstream stream = new_stream();
    CUdeviceptr base = device_alias(ring);
    ring->ping = ring->pong = 0;
    for (uint32_t round = 1; round <= ROUNDS; round++) {
        MUST(
            cuStreamWaitValue32(stream, base + offsetof(struct ring, ping), round, CU_STREAM_WAIT_VALUE_GEQ));
        MUST(cuStreamWriteValue32(stream, base + offsetof(struct ring, pong), round, 0));
    }
    box->value = true;
}

static void echo_by_kernel(struct box *box)
{
    box->value = kernels() != NULL;
    if (!box->value) {
        printf("%s: " NO_KERNELS "\n", box->label);
        return;
    }
    CUdeviceptr ping = device_alias(ring) + offsetof(struct ring, ping);
    CUdeviceptr pong = device_alias(ring) + offsetof(struct ring, pong);
    uint32_t last = ROUNDS;
    ring->ping = ring->pong = 0;
    MUST(cuLaunchKernel(kernels()->echo, 1, 1, 1, 1, 1, 1, 0, NULL, (void *[]){&ping, &pong, &last}, NULL));
}

static void synchronise(struct box *box)
{
    (void)box;
    MUST(cuCtxSynchronize());
}

static void ping(struct box *box)
{
    uint64_t times[ROUNDS];
    for (uint32_t round = 1; round <= ROUNDS; round++) {
        uint64_t start = clock_now();
        ring->ping = round;
        while (ring->pong != round) {
            if (clock_now() - start > 5 * SECOND)
                give_up("%s: no echo in round %u", box->label, round);
            if (clock_now() - start > 100 * MICROSECOND)
                sched_yield();
        }
        times[round - 1] = clock_now() - start;
    }
    printf("%s: %.1f us (median of %d)\n", box->label, median_us(times, ROUNDS), ROUNDS);
}

static void time_round_trip(struct worker gpu, struct worker cpu, step *echo, struct box box)
{
    worker_run(gpu, echo, &box);
    if (!box.value)
        return;
    worker_begin(gpu, synchronise, &box);
    worker_run(cpu, ping, &box);
    worker_finish(gpu, &box);
}

static void try_ring(struct worker gpu, struct worker cpu, const char *label, unsigned flags)
{
    struct box box = new_box(LEGACY, CHUNK, "%s", label);
    box.fd = memfd_create("ring", MFD_CLOEXEC | flags);
    if (box.fd < 0 || ftruncate(box.fd, CHUNK)) {
        printf("%s: not answered: %s\n", label, strerror(errno));
        return;
    }
    worker_run(gpu, register_ring, &box);
    if (!box.result)
        worker_run(cpu, register_ring, &box);
    close(box.fd);
    if (box.result)
        return;
    time_round_trip(gpu, cpu, echo_by_stream,
                    new_box(LEGACY, 0, "%s, round trip by stream operations", label));
    time_round_trip(gpu, cpu, echo_by_kernel, new_box(LEGACY, 0, "%s, round trip by a kernel", label));
}

void probe_host_ring(void)
{
    struct worker gpu = worker_start();
    struct worker cpu = worker_start();
    try_ring(gpu, cpu, "memfd", 0);
    try_ring(gpu, cpu, "memfd of huge pages (needs vm.nr_hugepages)", MFD_HUGETLB);
    worker_stop(cpu);
    worker_stop(gpu);
}
