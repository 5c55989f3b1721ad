/* This node's ends of its rails: the ports of RDMA devices, then the default TCP route, then the TCP
 * interfaces. A lane's rail is an index into them. Which there are is fixed once the daemon serves. */
#pragma once

#include <jansson.h>

#include "daemon/node.h"
#include "daemon/peers/address.h"
#include "proto/peer.pb-c.h"

#define TCP_RAILS_MAX 16 /* with the default route */
#define NICS_MAX (RAILS_MAX + TCP_RAILS_MAX)
#define NIC_NAME_MAX 72

/* Payload only. RDMA is counted by the daemon that posts it. */
struct traffic {
    uint64_t sent, received;
};

struct nic {
    char name[NIC_NAME_MAX]; /* "mlx5_0:1", "eth1", or "tcp" for the default route */
    unsigned channel;
    bool drained;
    struct traffic traffic;

    /* An interface's. */
    union endpoint endpoint;
    unsigned prefix_bits;
    char address[ADDRESS_MAX];
    Peer__Interface description;

    struct rail_thread *thread; /* once it has one */
};

struct nics {
    unsigned count;
    struct nic at[NICS_MAX];
    Peer__Interface *interfaces[TCP_RAILS_MAX]; /* for a Hello */
    bool ever_drained;
    bool threaded;
    struct locality *locality; /* NULL until it is known, and where it does not matter */
    struct locality *loaded;   /* the worker's */
    struct work loading;
};

static inline unsigned default_route(const struct node *node)
{
    return node->rail_count;
}

static inline unsigned interface_count(const struct node *node)
{
    return node->nics->count - default_route(node) - 1;
}

/* After verbs_open, and before any link. Closing waits for the rails' threads, and drops the lock for that.
 */
int nics_open(struct node *node);
void nics_close(struct node *node);
/* Once the engine runs: gives it its CPUs, and begins to find out what lies near what. */
int nics_start(struct node *node, struct failure *failure);
/* After a reload. */
void nics_choose_threads(struct node *node);

/* New chunks of this node and of its peers avoid a drained rail, unless they have no other way. An RDMA
 * device's name stands for all of its ports. */
int nic_drain(struct node *node, const char *name, bool drained, struct failure *failure);
/* [{name, channel, address, drained, peers, bytes_sent, bytes_received, bytes_in_flight, thread}]. A peer's
 * bytes are in link->traffic. */
json_t *nics_report(struct node *node);

/* interfaces.c: adds the interfaces that the settings choose, and that a peer can dial at this port. */
void interfaces_discover(struct node *node, const struct address *listen);
/* The interface that has this address, or 0. */
unsigned interface_with(const struct node *node, const union endpoint *address);
