/* What the planner believes that each channel costs. docs/planner.md explains the terms. */
#pragma once

#include "proto/basics.h"

#define COST_CHANNELS 6
#define COST_NAME_MAX 48

enum cost_term {
    COST_LATENCY, /* ns for which a chunk waits while nothing works on it */
    COST_CHUNK,   /* ns of work for each chunk */
    COST_RATE,    /* MiB/s, as are the other rates */
    COST_PIECE,   /* ns for each piece that is not packed */
    COST_ZERO_COPY_RATE,
    COST_DEVICE_RATE, /* from GPU memory to GPU memory */
    COST_PACK_CHUNK,
    COST_PACK_RATE,
    COST_PACK_PIECE,
    COST_PACK_HOST_PIECE, /* a kernel's piece of host memory */
    COST_SEEK,            /* ns for each piece of a file */
    COST_TERMS,
};

/* Zeroed, it holds the defaults. */
struct costs {
    double measured[COST_CHANNELS][COST_TERMS]; /* 0 where the default holds */
    bool one_core;                              /* so threads do not overlap; the planner sets it */
};

/* channel is a CHANNEL_* bit. Returns 0 for a term that the channel does not have. */
double cost_of(const struct costs *costs, unsigned channel, enum cost_term term);
bool cost_is_measured(const struct costs *costs, unsigned channel, enum cost_term term);
/* Such as "piece_ns". A cost's full name is its channel's, a dot, and this. */
const char *cost_term_name(enum cost_term term);
/* Returns NULL, or what is wrong and how to put it right. */
const char *costs_set(struct costs *costs, const char *name, double value);
