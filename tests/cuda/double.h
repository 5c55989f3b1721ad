/* What all parts of the CUDA double share. One lock guards all state; each entry point takes it by ENTER. */
#pragma once

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <pthread.h>

#include "proto/basics.h"

#define MAX_GPUS 8

/* The CUDA_DOUBLE_* switches; README.md explains them. Strings are NULL when unset. */
struct settings {
    long version, gpus, memory_mib, bar1_mib;
    long dmabuf, ipc, ipc_any_user, vmm, peer, orphans_fault, leaks;
    long latency_us, copy_delay_us, sm_delay_us, open_delay_us, close_delay_us, queue_depth, one_queue,
        fault_after;
    const char *visible, *attributes, *missing, *fail, *turns, *fault_file, *exclusive, *violations, *trace;
};

const struct settings *settings(void);
/* In a list such as "a=1,b", the text that follows the name; NULL if it is absent. */
const char *list_lookup(const char *list, const char *name, size_t length);

/* A primary context. "gpu" is a physical index, the same in every process; a CUdevice is an ordinal. */
struct CUctx_st {
    int gpu;
    unsigned retains, flags;
    unsigned generation; /* grows each time the context is destroyed */
    unsigned peers;      /* a bit for each gpu */
    unsigned objects;    /* streams, events and modules that have been made and not destroyed */
    size_t used, bar1_used;
    CUstream streams, null_stream;
};

struct process {
    pthread_mutex_t lock;
    pthread_cond_t progress; /* some stream has finished some work */
    bool initialised, forked;
    CUresult fault; /* sticky */
    uint64_t id;
    int devices, gpu_of[MAX_GPUS];
    struct CUctx_st contexts[MAX_GPUS];
};

extern struct process process;
extern __thread bool in_host_function;

/* Each level includes those before it. */
enum need { NEED_NOTHING, NEED_INIT, NEED_NO_FAULT, NEED_CONTEXT };

struct call {
    CUresult refusal;
    CUresult late; /* what a call that synchronises returns after it has waited */
    bool locked;
};

struct call call_enter(const char *function, enum need need);
void call_leave(struct call *call);

#define ENTER(need)                                                                                          \
    __attribute__((cleanup(call_leave))) struct call call = call_enter(__func__, need);                      \
    if (call.refusal)                                                                                        \
    return call.refusal

#define TRY(expression)                                                                                      \
    do {                                                                                                     \
        CUresult tried = (expression);                                                                       \
        if (tried)                                                                                           \
            return tried;                                                                                    \
    } while (0)

CUresult injected_failure(const char *name, size_t length);
bool turn_has_failed(void);
void turns_count_objects(void);

/* Reports a bug that the real driver would let pass. */
__attribute__((format(printf, 1, 2))) void violation(const char *format, ...);
__attribute__((format(printf, 1, 2))) void trace(const char *format, ...);
/* For a bad switch, or a machine on which the double cannot work. */
__attribute__((format(printf, 1, 2), noreturn)) void die(const char *format, ...);
void *allocate(size_t size); /* zeroed; never NULL */
uint64_t random_id(void);
uint64_t now_us(void);
void pause_unlocked(uint64_t microseconds);

CUcontext current_context(void);
bool device_is_valid(CUdevice device);
CUdevice ordinal_of(int gpu); /* -1 if it is hidden */
int attribute_of(CUdevice_attribute attribute);
