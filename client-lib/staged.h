/* The thread that serves staged regions: the library's side of proto/bounce.h. */
#pragma once

#include <gpurdma.h>
#include <pthread.h>

#include "proto/bounce.h"

struct staged {
    struct bounce *bounce; /* NULL until a region may stage */
    int fd;
    bool running; /* and the daemon has the bounce memory */
    bool stopping;
    pthread_t thread;
    struct gpu_stager *stager;

    /* Under client.mutex. */
    const gpurdma_region *serving;
    unsigned waiters;
};

/* Makes sure that the present daemon is served. Call in an operation, or while restating. */
int staged_start(gpurdma_client *client);
/* Ends the thread. No daemon may have the bounce memory any more. */
void staged_stop(struct staged *staged);
/* With the mutex. Waits until no job of this region is being done. */
void staged_await_region(gpurdma_client *client, const gpurdma_region *region);
void staged_free(struct staged *staged, bool forked);
