/* One daemon's state.
 *
 * Three kinds of thread run it: the engine moves data, the control thread serves sockets through libevent,
 * and workers do what is slow. One lock guards all state, and every function in the daemon expects it to be
 * held unless its comment says otherwise. The engine hands it over between turns; the control thread takes it
 * only to act on a message that it has already read and parsed, and does no I/O, pinning or cryptography
 * under it. libevent's objects belong to the control thread alone: others reach it through control_post. */
#pragma once

#include <pthread.h>

#include "daemon/base/tasks.h"
#include "daemon/config/options.h"
#include "daemon/engine/index.h"
#include "daemon/engine/loop.h"
#include "daemon/names/names.h"
#include "proto/token.h"

#define RAILS_MAX 16

/* clang-format off */
#define COUNTERS(X) \
    X(requests) X(failed_requests) X(staged_bytes) X(retries) \
    X(fences) X(atomics) X(repeated_atomics) X(tcp_bytes_sent) \
    X(tcp_bytes_received) X(tcp_zero_copy_bytes) X(verbs_bytes_written) X(verbs_bytes_read) \
    X(introductions) X(pair_bytes_sent) X(pair_bytes_received) X(pair_frames_sent) \
    X(pair_frames_received) X(verbs_ring_writes) \
    X(verbs_posts) X(verbs_work_requests) X(verbs_inline) X(verbs_flushes) \
    X(memcpy_bytes) X(gpu_bytes) X(library_bytes) X(file_bytes) \
    X(file_direct_bytes) X(file_syncs) X(gpu_kernels) X(agent_retries) X(relayed_bytes) \
    X(device_entries) X(tcp_forgeries) \
    X(relay_bypasses) X(plans_searched) X(sweeps)
/* clang-format on */

/* Byte counters count payload only. */
struct counters {
#define DECLARE_COUNTER(name) uint64_t name;
    COUNTERS(DECLARE_COUNTER)
#undef DECLARE_COUNTER
};

struct node {
    pthread_mutex_t lock;
    unsigned contenders; /* threads that wait for the lock, to whom the engine gives way */
    uint64_t now;        /* the clock when the lock was taken */

    struct options options;
    struct counters counters;
    uint64_t started;
    bool stopping;

    /* Set by peers_open. */
    struct node_id id;
    uint64_t cluster;
    char listen[ADDRESS_MAX], advertise[ADDRESS_MAX]; /* empty without --listen */

    struct event_base *events;
    struct mailbox mailbox;
    struct workers workers;
    struct engine engine;

    struct list clients, links, transfers;
    struct node_names names;
    unsigned rail_count; /* set by verbs_open, and fixed from then on */

    struct list tenants;
    struct bindings *bindings;

    struct control *control;
    struct registry *registry;
    struct staging *pool;
    struct memcpy_channel *memcpy;
    struct trace *trace;
    struct monitor *monitor;
    struct peers *peers;
    struct pairs *pairs;
    struct verbs *verbs;
    struct nics *nics;
    struct agent *agent;
    struct planner *planner;
    unsigned loans; /* of files' pages to TCP */
    struct files *files;

    struct transfer_index index;
};

/* On the control thread. Opening takes the options, and starts no thread. Closing is without the lock. */
int node_open(struct node *node, struct failure *failure);
int node_start(struct node *node, struct failure *failure);
void node_close(struct node *node);

/* For every thread but the engine. Unlocking wakes the engine if it has been given work. */
void node_lock(struct node *node);
void node_unlock(struct node *node);
