/* GPU work that the library does itself, in the program's own context.
 *
 * Every call leaves the thread's current context as it was. Errors are a negative errno and a failure. Calls
 * marked slow may wait for the GPU, so they belong in a GPU chore; the others wait only after an error. One
 * thread at a time may queue and poll, and slow calls may run beside that. */
#pragma once

#include <stddef.h>

#include "proto/cause.h"
#include "proto/reduction.h"

struct gpu_pointer {
    bool on_gpu; /* managed memory included; if not, the rest is zero */
    int device;
    void *context;      /* NULL stands for the device's primary one */
    uint64_t buffer_id; /* of the allocation or VMM chunk; never reused in this process */
};

/* It makes no system call, and never loads CUDA into a process that lacks it. */
int gpu_pointer_query(const void *address, struct gpu_pointer *pointer, struct failure *failure);

/* A queue on a private non-blocking stream. Its work runs in order. */
struct gpu_work;

/* Slow. Makes a queue in the context of GPU memory, and loads the kernels there. */
int gpu_work_new(const struct gpu_pointer *pointer, struct gpu_work **work, struct failure *failure);
/* Slow. Waits for its work. Free its scratch, pins and imports first. */
void gpu_work_free(struct gpu_work *work);
/* Fails, and says why, if the queue can only copy. */
int gpu_work_check_kernels(const struct gpu_work *work, struct failure *failure);
/* Whether the memory is in the queue's context. */
bool gpu_work_serves(const struct gpu_work *work, const struct gpu_pointer *pointer);

#define GPU_WORK_DEPTH 256U

/* How many more reductions and copies it takes now. Without room they give -EAGAIN, and no failure. */
unsigned gpu_work_room(struct gpu_work *work);
/* The pointers are GPU memory, imports, or the device addresses of pins. */
int gpu_work_reduce(struct gpu_work *work, const struct reduction *reduction, struct failure *failure);
/* In any direction. Host memory must be pinned, and is named by its host address. */
int gpu_work_copy(struct gpu_work *work, void *dst, const void *src, size_t size, struct failure *failure);
/* Marks the work so far. It needs no room. Marks never fall, and 0 has always been reached. */
int gpu_work_mark(struct gpu_work *work, uint64_t *mark, struct failure *failure);
/* 1 once all work before the mark is done and visible to the host and to other processes, else 0. It mostly
 * reads a word. Nothing announces a mark, so poll. After an error the work touches memory no more. */
int gpu_work_reached(struct gpu_work *work, uint64_t mark, struct failure *failure);

/* All slow. Scratch is not zeroed. It is exported without descriptors, and exposes no other memory. */
int gpu_work_alloc(struct gpu_work *work, size_t size, void **scratch, struct failure *failure);
void gpu_work_free_scratch(struct gpu_work *work, void *scratch);
/* Pins whole pages, for every context, and gives the address by which this queue's kernels reach them. */
int gpu_work_pin(struct gpu_work *work, void *host, size_t size, void **device_address,
                 struct failure *failure);
void gpu_work_unpin(struct gpu_work *work, void *host);

#define GPU_EXPORT_CHUNKS_MAX 64U

/* Plain bytes that describe GPU memory to another process, or to another thread of this one. */
struct gpu_export {
    uint8_t process[16]; /* with buffer_id and size, the key for a cache of imports */
    uint64_t buffer_id;
    uint64_t base, size; /* the whole allocation, or the chunks under the range, at the exporter's address */
    uint64_t context;
    uint8_t uuid[16];
    uint8_t ipc_handle[64];
    uint64_t chunk_count; /* of VMM memory, each with a descriptor; else 0 */
    uint64_t chunk_sizes[GPU_EXPORT_CHUNKS_MAX];
};

/* Slow. Gives chunk_count descriptors, which the caller passes on and closes. Memory that cannot be exported
 * gives -EOPNOTSUPP: managed and pool memory, too many chunks, and any VMM memory if fds is NULL. */
int gpu_export_make(void *address, size_t size, struct gpu_export *export, int *fds, struct failure *failure);

struct gpu_import;

/* Slow. It distrusts the export, and leaves the descriptors open. *base stands for the export's base, and has
 * at least its size. Close an import before its exporter frees the memory, and after the work on it. */
int gpu_import_open(struct gpu_work *work, const struct gpu_export *export, const int *fds,
                    struct gpu_import **import, void **base, struct failure *failure);
void gpu_import_close(struct gpu_import *import);
