/* Grants and leases. A grant is this node's own, or a peer's as the peer described it (see
 * remote/attached.h). */
#pragma once

#include "daemon/memory/region.h"
#include "proto/hash.h"

#define CLIENT_GRANTS_MAX (1U << 20) /* counted in members */
#define CLIENT_LEASES_MAX (1U << 20)

/* The part of a region that is granted. Without bytes, it is all. */
struct bounds {
    uint64_t offset, bytes;
};

struct member {
    struct region *region;
    struct bounds bounds;
    struct grant *grant;
    struct list in_region; /* of a grant of this node */
};

struct grant {
    struct grant_id id;
    struct node *node;
    unsigned refs;
    UT_hash_handle hh;

    unsigned access;
    uint64_t owner; /* the owning client's id */
    uint64_t epoch; /* see remote/sweep.h */
    uint32_t count;
    struct member *members; /* NULL while a peer's is not resolved, and once ours is closed and quiet */

    /* This node's. */
    struct gate gate;
    struct client *client;
    struct list place; /* among the client's grants, and later among the closed ones */
    struct waiter closing;

    /* A peer's. */
    struct link *link;
    uint64_t asked;     /* the serial of the Resolve that awaits its answer, or 0 */
    unsigned failures;  /* counts the times that it was refused, drained or lost... */
    enum cause failure; /* ...and this is why, the last time */
    struct doubt {
        uint64_t asked; /* the serial of the Sweep that awaits its answer, or 0 */
        uint64_t epoch;
        bool renewed; /* since that was sent */
    } doubt;
};

struct lease {
    uint64_t id;
    struct client *client;
    struct gate gate;
    struct list in_client;
    struct waiter closing;
    UT_hash_handle hh;
};

struct registry {
    struct node *node;
    struct grant *grants;
    struct lease *leases;
    struct list closed; /* the latest closed grants are kept, to tell latecomers why */
    size_t open_count, closed_count;
    unsigned restating_clients;
    struct timer grace;
};

int registry_open(struct node *node);
/* Counts from node->started. */
void registry_begin_grace(struct node *node);
void registry_close(struct node *node);
/* The daemon has just started, so what it does not know may yet be restated. engine_changed marks the end. */
bool registry_awaits_restating(const struct node *node);

/* The secret has GRANT_SECRET_BYTES. Needs no lock. */
void grant_id_from_secret(const uint8_t *secret, struct grant_id *id);
struct grant *grant_new(struct node *node, const struct grant_id *id);
/* Takes each member's region and bounds. Opening one that the client has open already does nothing. */
enum cause grant_open(struct client *client, const struct grant_id *id, const struct member *members,
                      uint32_t count, unsigned access);
struct grant *grant_find(struct node *node, const struct grant_id *id);
/* Finds an open grant, or returns why there is none: CAUSE_RETRY if its owner may yet restate it. */
enum cause grant_lookup(struct node *node, const struct grant_id *id, struct grant **grant);
/* Checks the member's number and the access. */
enum cause grant_member(const struct grant *grant, uint32_t member, unsigned access, struct region **region);
/* Once it is quiet, members becomes NULL. */
void grant_close(struct grant *grant, enum cause cause);

static inline struct grant *grant_ref(struct grant *grant)
{
    grant->refs++;
    return grant;
}

void grant_unref(struct grant *grant);

enum cause lease_open(struct client *client, uint64_t id);
/* Finds one of this client's; a closed one too, until it is quiet. */
struct lease *lease_find(struct client *client, uint64_t id);
void lease_close(struct lease *lease);
