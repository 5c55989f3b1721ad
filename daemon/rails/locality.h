/* How far each NIC is from each GPU and from each NUMA node's memory. Nothing here needs the lock. */
#pragma once

#include <sched.h>

#include "proto/basics.h"

#define NVIDIA_GPUS_FOLDER "/proc/driver/nvidia/gpus"

enum distance { DISTANCE_NEAR, DISTANCE_SAME_SOCKET, DISTANCE_FAR };

/* Where a region's bytes are. Zeroed, that is unknown, and every NIC is near. */
struct home {
    uint8_t gpu[16];  /* its UUID */
    uint16_t numa_id; /* plus one */
};

struct locality;
struct nics;

/* Slow. Returns NULL if the machine cannot be read. */
struct locality *locality_load(const struct nics *nics, const char *gpus_folder);
void locality_free(struct locality *locality);
/* These two take NULL. */
enum distance locality_distance(const struct locality *locality, const struct home *home, unsigned rail);
bool locality_cpus(const struct locality *locality, unsigned rail, cpu_set_t *cpus);

/* By the page at this address. */
struct home home_of_memory(const void *address);
struct home home_of_gpu(const uint8_t *uuid, size_t size);
