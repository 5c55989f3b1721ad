/* The slots of gpu-agent/shuttle.h, but the daemon makes the copies. They serve the messages on a stream
 * whose buffers are not bounced, for which this process's own GPU queues may be held up. Under the progress
 * lock. */
#pragma once

#include <gpurdma.h>

#include "gpu-agent/shuttle.h"

struct courier;

/* These two are called without the lock, and wait for the daemon. The first returns NULL on failure. */
struct courier *courier_new(gpurdma_client *client);
void courier_free(struct courier *courier);

void *courier_slot(struct courier *courier, unsigned slot);
/* The bytes must be in place: see streams_region_in_place. */
void courier_start(struct courier *courier, unsigned slot, void *gpu, size_t bytes, bool to_gpu);
enum shuttle_state courier_check(struct courier *courier, unsigned slot);
