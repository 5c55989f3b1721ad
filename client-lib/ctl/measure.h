/* Timed and verified copies between two regions. */
#pragma once

#include <gpurdma.h>
#include <jansson.h>

#include "proto/basics.h"
#include "proto/cause.h"

struct bench {
    gpurdma_client *client;
    gpurdma_region *local, *target;
    gpurdma_region *scratch; /* host memory through which the other two are filled and read back */
    uint8_t *scratch_bytes;
    uint64_t size; /* all three have at least this many bytes */
    uint64_t duration_ns;
    unsigned channel;
};

enum figure { FIGURE_BANDWIDTH, FIGURE_LATENCY, FIGURE_RATE, FIGURE_COUNT };
enum direction { DIRECTION_PUT, DIRECTION_GET, DIRECTION_COUNT };

/* Appends an object with the figures and the path to results, once the bytes have proved right. */
int measure(const struct bench *bench, enum figure figure, enum direction direction, json_t *results,
            struct failure *failure);
/* Returns a library call's result, and explains it if it is a failure. */
int check_call(int result, struct failure *failure);
/* For qsort, of uint64_t. */
int compare_times(const void *left, const void *right);
