/* The clients' and the daemon's memory that the agent has open. Any thread may call; all calls are slow. */
#pragma once

#include <pthread.h>

#include "gpu-agent/agent/gpus.h"

struct mappings {
    const struct gpus *gpus;
    pthread_mutex_t lock; /* for the list, and for opening GPUs */
    struct list all;
};

void mappings_init(struct mappings *mappings, const struct gpus *gpus);
/* Both leave the descriptors open. A host mapping that succeeds may leave a warning in the failure's text. */
int mappings_open_gpu(struct mappings *mappings, const Agt__OpenGpu *export, const int *fds,
                      Agt__Mapping *opened, struct failure *failure);
int mappings_open_host(struct mappings *mappings, const Agt__OpenHost *host, int fd, Agt__Mapping *opened,
                       struct failure *failure);
int mappings_close(struct mappings *mappings, uint64_t address, struct failure *failure);
