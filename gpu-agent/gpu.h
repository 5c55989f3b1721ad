/* What the client library needs of CUDA. Without the CUDA Toolkit at build time, all memory is host memory.
 * Every call leaves the thread's current context as it was. Errors are a negative errno and a failure. */
#pragma once

#include "proto/control.pb-c.h"
#include "proto/layout/layout.h"

struct gpu_memory; /* a range of GPU memory in this process, managed and pool memory included */

/* Sets *memory to NULL for host memory, pinned or not. It never loads CUDA into a process that lacks it. */
int gpu_identify(void *address, size_t size, struct gpu_memory **memory, struct failure *failure);
/* Zeroed memory that can be exported in every way that the device allows. */
int gpu_alloc(int device, size_t size, void **address, struct gpu_memory **memory, struct failure *failure);
/* Frees the description, and the memory too if gpu_alloc made it. */
void gpu_memory_free(struct gpu_memory *memory);
int gpu_memory_device(const struct gpu_memory *memory);
/* Appends to a text what CUDA has refused for this memory, with the remedy. */
void gpu_memory_add_caveats(const struct gpu_memory *memory, char *text, size_t size);

/* What is offered to the daemon for one range. */
struct gpu_offer {
    int dmabuf; /* or -1 */
    uint64_t dmabuf_offset;
    Ctl__GpuExport *export; /* or NULL */
    int *chunk_fds;         /* export->n_chunks of them */
    char why[256];          /* why a wanted export is missing, with the remedy */
};

/* Never fails: what cannot be exported is left out. */
void gpu_offer_make(struct gpu_memory *memory, bool want_dmabuf, bool want_ipc, struct gpu_offer *offer);
void gpu_offer_free(struct gpu_offer *offer);

/* Serves staged GPU regions from one thread, through a host buffer that it pins on first need. */
struct gpu_stager;

struct gpu_stager *gpu_stager_new(void *buffer, size_t size);
void gpu_stager_free(struct gpu_stager *stager);
/* Copies between the extent and packed, which lies in the buffer, and waits for that alone. */
enum cause gpu_stager_copy(struct gpu_stager *stager, struct gpu_memory *memory, struct extent extent,
                           void *packed, uint64_t size, bool to_gpu);
