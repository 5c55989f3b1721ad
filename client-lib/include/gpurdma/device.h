/* Device queues, through which running kernels copy and notify. This is the host's part, which gpurdma.h
 * includes; the kernels' is gpurdma_device.cuh. The daemon drains the queues and drives the NIC. */
#ifndef GPURDMA_H
#include "gpurdma.h"
#endif

#ifndef GPURDMA_DEVICE_H
#define GPURDMA_DEVICE_H

#define GPURDMA_DEVICE_FORMAT 1 /* of the queues, which kernels have compiled in */

typedef struct gpurdma_device gpurdma_device; /* a set of queues with one table of regions */

struct gpurdma_device_opts {
    size_t size;
    int device;           /* the CUDA ordinal whose kernels post, or GPURDMA_HOST for host threads */
    unsigned format;      /* GPURDMA_DEVICE_FORMAT; 0 is 1 */
    unsigned queue_count; /* 0 is 1. A client may have 4,096, in 64 sets */
    unsigned depth;       /* each queue's entries: a power of two from 4 to 65,536; 0 is 4,096 */

    /* Up to 4,096 regions, own or attached, which kernels name by their index. GPU regions that are only
     * staged are refused with -EOPNOTSUPP. The array may be reused on return. */
    gpurdma_region *const *regions;
    size_t region_count;

    /* The 64-bit words for which kernels wait, or NULL: an own host region in memory from gpurdma_alloc.
     * Share it with those who notify, and do not write to it. */
    gpurdma_region *notifications;

    int priority; /* GPURDMA_PRIORITY_* */
    /* For how long the daemon keeps looking at the queues without a pause after their last use, up to a
     * second; 0 is 10 ms. After that, it notices the first entry within about 4 ms. */
    unsigned spin_us;
};

/* Pass it to kernels by value. Only gpurdma_device.cuh reads its fields. */
struct gpurdma_device_view {
    uint32_t format, queue_count, depth, region_count;
    uint64_t notification_count;
    uint64_t entries, progress, alarms, attention, notifications, counters, consumed;
    uint64_t reserved[6];
};

/* The queues belong to the device's primary context, which is the CUDA runtime's. */
int gpurdma_device_open(gpurdma_client *client, const struct gpurdma_device_opts *opts,
                        gpurdma_device **device, struct gpurdma_device_view *view);
/* Cancels the entries that have not ended, releases waiting kernels with -ECANCELED, and waits for the GPU's
 * kernels to end. Host threads must have left the queues before. gpurdma_close closes what is left. */
int gpurdma_device_close(gpurdma_device *device);

/* Returns 0, or the error that has stopped the queue. Either way it sets *succeeded, unless that is NULL, to
 * how many entries have succeeded, which is also the number of the one that failed. */
int gpurdma_device_status(gpurdma_device *device, unsigned queue, uint64_t *succeeded);
/* Cancels the entries that have not ended, empties the queues and forgets their errors. Notifications stay,
 * and so does the view. Nothing may be using the queues. */
int gpurdma_device_reset(gpurdma_device *device);
/* Has the daemon look at the queues without a pause, as after a use. Call it before a launch that follows a
 * rest, if the first entry's latency counts. */
int gpurdma_device_wake(gpurdma_device *device);

#endif
