/* A source and its destinations, each with a client of its own, on daemons in the order of a relay chain. */
#pragma once

#include "tests/support/buffer.h"
#include "tests/support/client.h"
#include "tests/support/relay.h"

#define FAN_NODES_MAX 4
#define FAN_TARGETS_MAX 6

struct fan_node {
    struct daemon *daemon;
    struct relay *wire; /* in front of it, if asked for */
};

struct fan_target {
    struct buffer *buffer; /* from FAR_SEED; NULL for one that was added by its token */
    const char *token;     /* to write only */
    gpurdma_region *attached;
    struct gpurdma_copy_opts opts;
};

struct fan {
    struct daemon *home;
    gpurdma_client *client;
    struct buffer *source; /* from NEAR_SEED */
    size_t node_count, count;
    struct fan_node nodes[FAN_NODES_MAX]; /* the first relay first */
    struct fan_target targets[FAN_TARGETS_MAX];
    gpurdma_request requests[FAN_TARGETS_MAX];
};

struct fan_setting {
    size_t nodes, size;
    enum memory source;
    bool wires, verbs;
    const char *const *arguments; /* of every daemon; default: a peer timeout longer than any pause */
};

struct fan *fan_new(struct fan_setting setting);
struct fan_target *fan_add(struct fan *fan, const struct daemon *daemon, enum memory kind);
struct fan_target *fan_add_token(struct fan *fan, const char *token);
void fan_add_to_each_node(struct fan *fan, enum memory kind);

void fan_start(struct fan *fan);
/* Returns once a quarter has passed that node's wire, which holds the rest back. */
void fan_start_stalled(struct fan *fan, size_t node);
/* The target's request succeeds, and its buffer has the source's bytes. */
void fan_expect_arrival(struct fan *fan, size_t target);
void fan_expect_all_arrive(struct fan *fan);
