/* A group's state. Once it has formed, all of it is under the progress lock. */
#pragma once

#include "client-lib/client.h"
#include "client-lib/groups/format.h"
#include "client-lib/groups/lane.h"
#include "client-lib/groups/windows.h"

#define TIMEOUT_MS_MAX ((uint64_t)1 << 40)

struct member {
    gpurdma_peer peer;
    gpurdma_region *scratch[SCRATCH_KINDS]; /* once they are attached */
    uint16_t node, local;
    bool contacted; /* it may be waiting for this rank */
    bool left;
    bool present;   /* it has answered the roll call... */
    uint64_t calls; /* ...and said this */
};

struct node {
    uint16_t first, size; /* in by_node */
};

/* A rank of this node, this one included. */
struct mate {
    int rank;
    int bell; /* an eventfd */
    struct page *page;
    void *pinned; /* the page's device address, once it is pinned */
    struct view views[WINDOWS_MAX];
};

/* One collective, in its request's room. */
struct collective_call {
    struct list link;
    struct signature signature;
    uint8_t *output;
    const uint8_t *input;
    uint64_t output_bytes, input_bytes; /* 0 for a buffer that this rank does not use */
    struct span *blocks;                /* of an alltoallv: the output's, then the input's */
    uint64_t deadline, timeout;         /* 0 without one of its own */
    gpurdma_group *group;
    bool in_place;
};

enum phase { PHASE_PREPARE, PHASE_STAGE, PHASE_MEET, PHASE_MAP, PHASE_VERDICT, PHASE_WORK, PHASE_CLOSE };

/* The collective whose turn it is. */
struct run {
    struct collective_call *call;
    enum phase phase;
    unsigned met;   /* mates that have posted in this phase */
    unsigned looks; /* until it counts as stalled */
    uint64_t stalled_at, roll_ends;
    bool reported_stall, called_roll;
    bool small; /* the inputs travel in the posts */
    bool input_on_gpu, output_on_gpu;

    /* The same on all ranks of the node. */
    bool on_gpu; /* kernels and GPU scratch, not the CPU and host scratch */
    bool direct; /* inputs and outputs hold every mate's buffers */
    unsigned within, across;
    uint64_t tag;

    /* Fills an idle lane with the next chunk's steps, or returns false. */
    bool (*plan)(gpurdma_group *group, struct lane *lane);
    uint64_t chunk;       /* the next one's number */
    uint64_t chunk_count; /* elements, or for moves bytes, in a whole chunk */
    uint64_t turn, moved; /* of a pairwise exchange */

    unsigned verdict;
    bool has_opened_views;
    struct offer offers[NODE_RANKS_MAX];
    const uint8_t *inputs[NODE_RANKS_MAX];
    uint8_t *outputs[NODE_RANKS_MAX];
    uint8_t *scratch[NODE_RANKS_MAX];
};

/* Slow work for the group, one piece at a time. Collectives wait for it. */
struct errand {
    struct chore chore;
    void (*run)(gpurdma_group *group);    /* without the lock */
    void (*finish)(gpurdma_group *group); /* with it */
    bool busy;
};

struct listener {
    struct sequel sequel;
    gpurdma_group *group;
    int rank; /* whose farewell it awaits, or GPURDMA_ANY_RANK for notices */
    bool posted, ended;
    struct notice notice;
};

struct gpurdma_group {
    struct driver driver;
    gpurdma_client *client;
    struct progress *progress;
    gpurdma_endpoint *endpoint;
    int rank, size;
    unsigned flags;
    uint64_t timeout, join_timeout;
    bool connecting, formed, closing, armed;
    bool mute; /* its endpoint is being closed */
    struct gpurdma_algorithm forced;

    struct member *members;
    struct node *nodes;
    uint16_t *by_node;
    unsigned node, node_count, widest_node;
    unsigned local, mate_count;
    struct mate *mates;

    struct page *page;
    gpurdma_region *scratch_region;
    char scratch_token[GPURDMA_TOKEN_MAX];
    struct fd_watch bell;

    struct list calls;
    uint64_t call_count, sequence, finished;
    struct run run;
    struct lane lanes[LANES + 1];
    bool must_poll;   /* nothing will announce what a lane waits for */
    uint64_t strides; /* rises with every step taken */

    struct errand errand;
    struct windows windows;
    struct gpu_side gpu;

    struct fault fault;
    struct listener listeners[NODE_RANKS_MAX + 1];
    unsigned listener_count;
    struct list messages;    /* the program's own, while they run */
    unsigned inner_requests; /* whose sequels are still to come */
    unsigned notices;        /* those of them that close waits for */
    struct alarm alarm;
    uint64_t alarm_at;
    struct notice stalled; /* the latest from the previous node */
    int leaver;            /* the rank that left after the fewest collectives, or -1... */
    uint64_t leaver_finished;
    struct fault suspicion; /* becomes the fault unless a better one is heard of... */
    uint64_t suspicion_at, suspicion_strides;
    char why[512];
};

static inline int group_check(const gpurdma_group *group)
{
    if (unlikely(!group))
        return fail_null("group");
    return client_check(group->client);
}

/* With the lock: whether the group takes requests. */
static inline int group_check_usable(const gpurdma_group *group)
{
    if (unlikely(group->fault.cause))
        return fail(cause_status(group->fault.cause), "%s", group->fault.text);
    if (unlikely(!group->formed))
        return fail(-EINVAL, "the group has not formed yet; call gpurdma_group_connect first");
    return 0;
}

static inline int group_check_rank(const gpurdma_group *group, int rank)
{
    if (unlikely(rank < 0 || rank >= group->size))
        return fail(-EINVAL, "there is no rank %d; the group has ranks 0 to %d", rank, group->size - 1);
    return 0;
}

static inline int node_rank(const gpurdma_group *group, unsigned node, unsigned local)
{
    return group->by_node[group->nodes[node].first + local];
}

static inline unsigned all_mates(const gpurdma_group *group)
{
    return (1U << group->mate_count) - 1;
}

static inline struct post *post_of(const gpurdma_group *group, unsigned local)
{
    return &group->mates[local].page->posts[group->sequence & 1];
}

static inline struct local *call_request(struct collective_call *call)
{
    return container_of(call, struct local, room);
}

/* life.c */
void mates_drop(gpurdma_group *group);
void errand_start(gpurdma_group *group, void (*run)(gpurdma_group *), void (*finish)(gpurdma_group *));
/* The same as a GPU chore, which a collective on a stream never needs. */
void errand_start_on_gpu(gpurdma_group *group, void (*run)(gpurdma_group *), void (*finish)(gpurdma_group *));
/* Wakes the mates that sleep, after a store to this rank's page. */
void mates_wake(gpurdma_group *group);
void mates_alert(gpurdma_group *group, unsigned alert);

/* driver.c. group_submit takes the lock and never waits; it takes over call->blocks only if it succeeds. */
int group_submit(gpurdma_group *group, const struct collective_call *call,
                 const struct gpurdma_copy_opts *opts, gpurdma_request *request);
bool group_poll(struct driver *driver);
bool group_arm(struct driver *driver);

/* ranks.c */
void group_messages_cancel(gpurdma_group *group);
