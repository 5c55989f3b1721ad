/* What the examples' hosts share. Each runs as two ranks, which find each other through a folder:
 *
 *   example 0 FOLDER &  example 1 FOLDER
 *
 * Every failure ends the program. */
#pragma once

#include <cuda.h>
#include <gpurdma.h>

#include "shapes.h"

struct rank {
    unsigned number, meetings;
    const char *folder;
    gpurdma_client *client;
    gpurdma_region *regions[REGION_COUNT];
    void *data;
    uint64_t *words;

    /* With a GPU. */
    CUmodule module;
    CUdeviceptr outcome;
    gpurdma_device *device;
    struct gpurdma_device_view view;
};

_Noreturn void quit(const char *why);
void must_cuda(CUresult result);
double microseconds(void);

/* Reads RANK FOLDER and, where given, the count and the size, which may be NULL. */
void rank_parse(struct rank *rank, int argc, char **argv, const char *usage, unsigned *count, unsigned *size,
                unsigned size_max);
/* Allocates the data and the notifications, attaches the peer's, and on a GPU opens the queues. */
void rank_open(struct rank *rank, int device, size_t bytes, unsigned queues);
void rank_close(struct rank *rank);
/* Returns once the peer has called it as often. */
void rank_meet(struct rank *rank);

/* Returns once the kernel has ended. */
void rank_launch(struct rank *rank, const char *kernel, unsigned blocks, unsigned threads, void **parameters);
void rank_check_outcome(struct rank *rank);

/* The host's forms of a put with a notification, and of the wait until a word has reached a count. */
void rank_put(struct rank *rank, uint64_t to, uint64_t from, uint64_t bytes, unsigned word);
void rank_await(struct rank *rank, unsigned word, uint64_t count);
