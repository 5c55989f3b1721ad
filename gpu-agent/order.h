/* Holding up one of the program's streams until the host lets it go on. Every call leaves the thread's
 * current context as it was, and may be made while a stream is being captured. */
#pragma once

#include "proto/basics.h"
#include "proto/cause.h"

/* In pinned memory. At its turn the stream clears `open`, and waits until one of the first two words is set.
 * So a graph can come any number of times, and nothing hangs once the gate is open for good. */
struct gpu_gate {
    _Alignas(8) uint32_t open;
    uint32_t open_for_good;
    uint32_t passed;  /* set by a stream that has left, but not by a graph */
    uint32_t dropped; /* set once a graph and its instances are destroyed */
};

struct gpu_stream {
    void *handle, *context;
    void *graph; /* that is being captured, or NULL */
    uint64_t id; /* never reused; 0 under capture */
    int device;
    bool can_flush;
};

int gpu_stream_identify(void *handle, struct gpu_stream *stream, struct failure *failure);

/* Host memory that is pinned for every context. */
struct gpu_pin;

int gpu_pin_new(const struct gpu_stream *stream, void *address, size_t size, struct gpu_pin **pin,
                struct failure *failure);
/* Waits for the GPU's work. With for_good it does not, and the memory stays pinned until the process ends. */
void gpu_pin_free(struct gpu_pin *pin, bool for_good);

/* Bytes that go by a pinned bounce buffer: into it before the gate, out of it after the gate, or both. */
struct gpu_transfer {
    void *address;
    uint64_t offset, size;
    bool load, store;
};

struct gpu_hold {
    struct gpu_stream stream;
    struct gpu_gate *gate;
    uint8_t *bounce;
    struct gpu_transfer *transfers;
    size_t transfer_count;
};

/* These put the two halves of a hold on its stream. Like any CUDA call they wait if its queue is full. Under
 * capture, `dropped` will be set even if they fail. */
int gpu_hold_begin(const struct gpu_hold *hold, struct failure *failure);
int gpu_hold_end(const struct gpu_hold *hold, struct failure *failure);

/* Fails if the context has had an error after which none of its streams runs. */
int gpu_context_check(void *context, struct failure *failure);
