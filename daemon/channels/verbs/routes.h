/* The ways in which this node's rails might reach a peer's. */
#pragma once

#include "daemon/channels/verbs/rail.h"

struct remote_rail {
    uint32_t transport;
    unsigned address_count;
    union endpoint addresses[RAIL_ADDRESSES_MAX];
};

/* From an address of one of our rails to an address of one of the peer's. */
struct route {
    uint8_t rail, address, remote_rail, remote_address;
};

struct routes {
    unsigned remote_count;
    struct remote_rail remotes[RAILS_MAX];
    uint64_t tried[RAILS_MAX][RAIL_ADDRESSES_MAX]; /* a bit for each of the peer's addresses */
};

/* Leaves out the addresses that make no sense. */
void routes_init(struct routes *routes, const Peer__Hello *hello);
/* Finds the route not tried yet whose ends have the longest prefix in common, among the rails in the masks.
 */
bool routes_best(const struct routes *routes, const struct node *node, unsigned rails, unsigned remote_rails,
                 struct route *best);
void routes_mark(struct routes *routes, struct route route, bool tried);
void routes_forget_tries(struct routes *routes);

const union endpoint *route_source(const struct node *node, struct route route);
const union endpoint *route_target(const struct routes *routes, struct route route);
