/* Probes ask a real driver what its documentation leaves open. They judge nothing: each prints what it saw.
 */
#pragma once

#include <sys/types.h>

#include "gpu-agent/driver.h"
#include "proto/basics.h"

#define CHUNK (2 * MIB)
#define PATTERN 0x5a

void probe_ipc_users(void);
void probe_ipc_namespaces(void);
void probe_dmabuf_export(void);
void probe_neighbours(void);
void probe_exporter_end(void);
void probe_latency(void);
void probe_stream_wait(void);
void probe_host_ring(void);
void probe_costs(void);
void probe_fault(void);

/* worker.c. The probe's own process never loads CUDA; it has workers, each exec'ed, run its steps. */

enum memory_kind { LEGACY, VMM };

/* A step's input and output. The descriptor travels with it, and whoever sends the box loses it. */
struct box {
    enum memory_kind kind;
    size_t size;
    int fd; /* or -1 */
    CUipcMemHandle handle;
    CUdeviceptr address;
    CUresult result;
    uint64_t value;
    char label[96];
};

typedef void step(struct box *box);

struct isolation {
    uid_t uid;      /* 0 keeps the probe's */
    int namespaces; /* CLONE_NEW*; a mount namespace comes with an empty /dev/shm */
};

struct worker {
    pid_t pid;
    int link;
};

__attribute__((format(printf, 3, 4))) struct box new_box(enum memory_kind kind, size_t size,
                                                         const char *label, ...);
const char *kind_name(enum memory_kind kind);
/* False, after printing why, if this machine does not allow the isolation or CUDA does not start in it. */
bool worker_start_isolated(struct worker *worker, struct isolation isolation, const char *label);
struct worker worker_start(void);
void worker_begin(struct worker worker, step *function, struct box *box);
void worker_finish(struct worker worker, struct box *box);
void worker_run(struct worker worker, step *function, struct box *box);
void worker_stop(struct worker worker);
void worker_kill(struct worker worker);
int worker_main(void);
extern uint64_t start_up_nanoseconds; /* in a worker: loading, cuInit and the context */
/* Prints that the probe broke down, and exits with 1. */
__attribute__((format(printf, 1, 2), noreturn)) void give_up(const char *format, ...);

/* steps.c: what runs in workers, which have device 0's primary context current. */

extern const struct cuda_driver *cuda;

#define MUST(call) must(cuda->call, #call)
void must(CUresult result, const char *call);
int device_attribute(CUdevice_attribute attribute);
CUstream new_stream(void);
void *new_pinned(size_t size);
CUdeviceptr device_alias(void *pinned);
CUdeviceptr new_legacy(size_t size); /* filled with PATTERN, as is the next */
CUdeviceptr new_vmm(size_t size, bool rdma_capable);
/* "works", "has wrong bytes", or the error of reading it. */
const char *read_back(CUdeviceptr address, size_t size);
double median_us(uint64_t *nanoseconds, size_t count);

step export_memory; /* kind, size -> address, and handle or fd */
step import_memory; /* kind, size, handle or fd -> result, address */
step free_export;   /* kind, size, address -> result */
step close_import;  /* likewise */
step report_import; /* imports, reads, and prints the outcome after the label */
step free_bytes;    /* -> value */

/* kernels.c */

struct kernels {
    CUfunction spin;  /* (uint32_t *stop, uint64_t nanoseconds): until either */
    CUfunction echo;  /* (uint32_t *ping, uint32_t *pong, uint32_t last): until last, or for 10 s */
    CUfunction fault; /* (): stores to an unmapped address */
};

const struct kernels *kernels(void); /* NULL if the driver runs none */
#define NO_KERNELS "not answered: this driver runs no kernels"
