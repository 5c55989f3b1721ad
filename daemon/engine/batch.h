/* Small copies that lie next to each other in a ring, between the same two regions, run as one transfer. */
#pragma once

#include "proto/layout/layout.h"
#include "proto/ring.h"

#define BATCH_MAX 1024U

struct intake;

struct batch {
    uint32_t count;
    struct layout *src, *dst; /* lists with one piece a request, in this allocation */
    uint64_t ids[];           /* RING_CANCEL marks one that has been cancelled */
};

/* Makes a batch of up to `most` of the ring's next entries, of which `first` is a private copy, and gives
 * that their size. Returns NULL if it stays alone. */
struct batch *batch_gather(const struct intake *intake, struct ring_request *first, uint32_t most);
/* Completes each request of a batch that has succeeded. */
void batch_complete(const struct batch *batch, struct intake *intake, const struct ring_result *result);
