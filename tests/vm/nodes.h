/* Two daemons in a guest, and the scenes that several programs play between them. */
#pragma once

#include "tests/support/support.h"

#define SIZE (MIB + 8191)
#define PAGE ((size_t)4096)
#define BY_VERBS OPTS(.require_channels = GPURDMA_CHANNEL_VERBS)
/* Left to itself, the planner packs the tests' tiny pages through the pool. */
#define UNPACKED OPTS(.flags = GPURDMA_NO_PACK_SRC | GPURDMA_NO_PACK_DST)
#define ONE_HOP ((struct matrix){.opts = UNPACKED, .put_path = "verbs", .get_path = "verbs"})

/* near makes the requests, and far owns the other side. */
struct nodes {
    struct daemon *near, *far;
    gpurdma_client *requester, *owner;
    json_t *near_before, *far_before; /* their counters when they were joined */
};

/* With verbs and a small pool, and patient enough for an emulated machine, which can stand still for seconds.
 */
struct daemon *node_start(struct daemon_options options);
#define NODE(...) node_start((struct daemon_options){__VA_ARGS__})
struct nodes nodes_join(struct daemon *near, struct daemon *far);
/* Stops the daemon for a restart, and starts the next as soon as the socket is free. Returns the old process,
 * which may linger. */
pid_t node_hand_over(struct daemon *daemon);

/* As daemon_report and daemon_counter, without the cost of starting gpurdmactl in a guest. */
json_t *node_report(const struct daemon *daemon, const char *topic);
json_t *counters_of(const struct daemon *daemon);
uint64_t node_counter(const struct daemon *daemon, const char *name);
json_t *counted_since(const struct daemon *daemon, json_t *before);
void expect_count(json_t *counters, const char *name, uint64_t expected);
unsigned queue_pairs_of(pid_t pid);
/* Adds up one of the shim's counters over the queue pairs that are gone. */
uint64_t shim_total(const char *file, const char *name);

void skip_without_gpu(void);
/* check_copies between new buffers, by verbs and never by TCP. */
uint64_t copy_all_ways(const struct nodes *nodes, enum memory near, enum memory far, size_t size,
                       struct matrix matrix);
/* So many bytes went each way by verbs, and none by TCP. Returns the requester's counts. */
json_t *expect_only_verbs(const struct nodes *nodes, uint64_t bytes);

/* Far more copies of a whole buffer than can end while a test does something else. */
enum { FLOOD = 200 };
struct flood {
    gpurdma_client *client;
    gpurdma_request requests[FLOOD];
};

/* Returns once the first has landed. */
struct flood flood_start(gpurdma_client *client, gpurdma_region *dst, gpurdma_region *src,
                         const struct gpurdma_copy_opts *opts);
/* Some of it must have been stopped, with this error and no other. */
void expect_flood_cut_short(const struct flood *flood, int error);

void check_a_closed_lease(const struct nodes *nodes);
/* The requester's daemon is frozen in mid-copy, while the owner revokes and refills the region. */
void check_a_frozen_writer(const struct nodes *nodes);
void check_a_frozen_reader(const struct nodes *nodes);
