/* The conductor's side: the daemons, each behind a relay, and the workers. */
#pragma once

#include "tests/chaos/board.h"
#include "tests/support/support.h"

/* Node 0's daemon and seat 0's worker last for the whole run, so that their leaks add up. */
#define STEADY 0

struct node {
    struct daemon *daemon;
    struct relay *relay;
    off_t log_bytes; /* that have their time */
};

struct cluster {
    struct board *board;
    const char *board_path;
    uint64_t random;
    unsigned lives;
    struct node nodes[NODES];
    const char *violations[SEATS]; /* what the CUDA double has against the seat's workers */
    size_t violations_read[SEATS];
    struct child *workers[SEATS]; /* NULL while the seat is empty */
};

struct cluster *cluster_start(uint64_t seed);
struct life *cluster_life(const struct cluster *cluster, unsigned seat);
void cluster_fill_seat(struct cluster *cluster, unsigned seat);
/* If the seat's worker has ended, checks that it was meant to, and empties the seat. */
bool cluster_reap(struct cluster *cluster, unsigned seat);
/* Looks for workers that have failed or hang, and calls the next group. */
void cluster_tend(struct cluster *cluster);
/* Has all workers close their clients, and waits for them. */
void cluster_dismiss(struct cluster *cluster);
