#include "daemon/planner/costs.h"

#include <stdio.h>
#include <strings.h>

#define COST_MIN 0.001
#define COST_MAX 1e9

/* A server with a 100 Gbit/s RDMA NIC, a GPU on PCIe 4, and files in the page cache or on NVMe. The rows are
 * in the order of the CHANNEL_* bits, and the columns in that of enum cost_term. */
/* clang-format off */
static const double defaults[COST_CHANNELS][COST_TERMS] = {
    /*            latency  chunk   rate  piece  zero-copy  device  pack: chunk    rate  piece  host piece  seek */
    /* memcpy */ {      0,   300,  8000,     5,         0,      0,           0,      0,     0,          0,    0},
    /* tcp    */ {  15000,  4000,  3500,   120,      5000,      0,           0,  10000,     5,          0,    0},
    /* verbs  */ {   3000,   500, 11000,    80,         0,      0,           0,      0,     0,          0,    0},
    /* gpu    */ {  10000,  4000, 22000,  1500,         0, 600000,        5000, 900000,   0.2,         30,    0},
    /* staged */ {  10000,  1500,  8000,     5,         0,      0,           0,      0,     0,          0,    0},
    /* file   */ {  20000,  5000,  3000,   100,         0,      0,           0,      0,     0,          0, 1500},
};
/* clang-format on */

static const char *const term_names[COST_TERMS] = {
    [COST_LATENCY] = "latency_ns",
    [COST_CHUNK] = "chunk_ns",
    [COST_RATE] = "mib_per_s",
    [COST_PIECE] = "piece_ns",
    [COST_ZERO_COPY_RATE] = "zero_copy_mib_per_s",
    [COST_DEVICE_RATE] = "device_mib_per_s",
    [COST_PACK_CHUNK] = "pack_chunk_ns",
    [COST_PACK_RATE] = "pack_mib_per_s",
    [COST_PACK_PIECE] = "pack_piece_ns",
    [COST_PACK_HOST_PIECE] = "pack_host_piece_ns",
    [COST_SEEK] = "seek_ns",
};

bool cost_is_measured(const struct costs *costs, unsigned channel, enum cost_term term)
{
    return costs->measured[__builtin_ctz(channel)][term] > 0;
}

double cost_of(const struct costs *costs, unsigned channel, enum cost_term term)
{
    int row = __builtin_ctz(channel);
    return cost_is_measured(costs, channel, term) ? costs->measured[row][term] : defaults[row][term];
}

const char *cost_term_name(enum cost_term term)
{
    return term_names[term];
}

static double *find_cost(struct costs *costs, const char *name)
{
    for (unsigned row = 0; row < COST_CHANNELS; row++) {
        for (unsigned term = 0; term < COST_TERMS; term++) {
            char known[COST_NAME_MAX];
            snprintf(known, sizeof(known), "%s.%s", channel_name(1U << row), term_names[term]);
            if (defaults[row][term] > 0 && strcasecmp(name, known) == 0)
                return &costs->measured[row][term];
        }
    }
    return NULL;
}

const char *costs_set(struct costs *costs, const char *name, double value)
{
    double *cost = find_cost(costs, name);
    if (!cost)
        return "is not a cost; 'gpurdmactl topology' lists them";
    if (!(value >= COST_MIN && value <= COST_MAX))
        return "needs a number from 0.001 to 1000000000";
    *cost = value;
    return NULL;
}
