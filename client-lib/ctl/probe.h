/* Times forced copies on one channel, and works out the planner's costs from them. */
#pragma once

#include "client-lib/ctl/measure.h"

struct calibration {
    gpurdma_client *client;
    gpurdma_region *host, *other_host; /* shared */
    uint64_t size;                     /* a power of two; every region has at least this many bytes */
    double call_ns;                    /* of the least copy, which every probe pays; probe_memcpy sets it */
    json_t *costs;                     /* the results, by name */
    struct failure *failure;
};

/* Each returns -EOPNOTSUPP if its channel cannot reach the region, whose bytes it may overwrite. */
int probe_memcpy(struct calibration *calibration);
int probe_staged(struct calibration *calibration, gpurdma_region *heap);
int probe_file(struct calibration *calibration, gpurdma_region *file);
int probe_gpu(struct calibration *calibration, gpurdma_region *gpu, gpurdma_region *other_gpu);
int probe_tcp(struct calibration *calibration, gpurdma_region *remote);
int probe_verbs(struct calibration *calibration, gpurdma_region *remote);
