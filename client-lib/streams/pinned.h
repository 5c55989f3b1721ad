/* The pinned memory of stream order: gates and bounce buffers. It is reused, and not unpinned before the
 * client closes, because that waits for every stream, a held one too. */
#pragma once

#include "client-lib/client.h"
#include "gpu-agent/order.h"

#define GATES_MAX 16384U
#define BOUNCE_TOTAL_MAX (4096 * MIB)

/* The requests of one stream can share one, since each has left it before the next fills it. */
struct stream_bounce {
    struct list link;
    gpurdma_region *region;
    uint8_t *view; /* the pinned mapping: a second one, so that a graph can outlive the region */
    struct gpu_pin *pin;
    uint64_t size;
    unsigned users;
    uint64_t shared_by; /* the id of the stream whose next request may take it too... */
    bool is_shared;     /* ...if this is set */
};

struct pinned {
    gpurdma_client *client;
    struct gpu_gate *gates;
    struct gpu_pin *gates_pin;
    uint32_t gates_used, free_count;
    uint16_t free_gates[GATES_MAX];
    struct list bounces;
    uint64_t bounce_bytes;
};

void pinned_init(struct pinned *pinned, gpurdma_client *client);
/* What has not been given back stays pinned and mapped, for the graph or the stream that may yet touch it. */
void pinned_free(struct pinned *pinned);

/* Without the progress lock. Both set the last error. */
int pinned_take_gate(struct pinned *pinned, const struct gpu_stream *stream, struct gpu_gate **gate);
int pinned_take_bounce(struct pinned *pinned, const struct gpu_stream *stream, uint64_t size,
                       struct stream_bounce **bounce);

/* With it. Either may be NULL. */
void pinned_give(struct pinned *pinned, const struct gpu_gate *gate, struct stream_bounce *bounce);
