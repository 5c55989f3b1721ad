/* A row is one target: some work, done by gpurdma and by a peer in turn. A file of rows joins a group through
 * the table in main.c. */
#pragma once

#include "proto/basics.h"

#define PEER_SETTINGS_MAX 2
#define NOTE_MAX 160

enum unit {
    MIB_PER_SECOND,
    MILLION_PER_SECOND,
    MICROSECONDS,
    NANOSECONDS,
    PERCENT,
    WRITES,
    MEBIBYTES,
    PLAIN_BYTES
};
enum place { ON_HOST, IN_GUEST, ON_GPU };

/* One series of measurements. What prepare makes lasts until its end. */
struct series {
    const void *work; /* the row's */
    bool pinned;
    bool rehearsal; /* only to see that it runs: do little work */
    void *rig;      /* what prepare returned */
    char *note;     /* NOTE_MAX bytes, for a line below the row */
};

struct peer {
    const char *name;
    unsigned settings;            /* how many it has, if more than one; the best counts */
    const char *(*problem)(void); /* why it cannot run, or NULL; optional */
    double (*measure)(const struct series *series, unsigned setting);
};

struct row {
    const char *title;
    enum unit unit;
    enum place place;
    double target; /* a ratio to the peer; without a peer, a figure to beat */
    const struct peer *peer;
    const void *work;
    void *(*prepare)(const struct series *series);
    /* Times completed work, and checks what it did. */
    double (*measure)(const struct series *series);
};

struct rows {
    const struct row *rows;
    size_t count;
};

extern const struct rows small_message_rows;
extern const struct rows copy_rows, idle_rows, verbs_rows, gpu_rows, gpu_layout_rows, layout_rows,
    priority_rows, file_rows, choice_rows;
extern const struct rows kernel_rows;
extern const struct rows service_rows, rail_rows, scaling_rows;
extern const struct rows collective_rows;
extern const struct rows large_message_rows;

static inline double mib_per_second(uint64_t bytes, uint64_t nanoseconds)
{
    return (double)bytes / MIB * SECOND / (double)nanoseconds;
}
