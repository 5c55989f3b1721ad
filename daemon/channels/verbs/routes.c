#include "daemon/channels/verbs/routes.h"

#include <string.h>

_Static_assert(RAIL_ADDRESSES_MAX <= 64 / RAILS_MAX, "a word has a bit for each of a peer's addresses");

void routes_init(struct routes *routes, const Peer__Hello *hello)
{
    *routes = (struct routes){.remote_count = MIN(hello->n_rails, RAILS_MAX)};
    for (unsigned i = 0; i < routes->remote_count; i++) {
        const Peer__Rail *told = hello->rails[i];
        struct remote_rail *remote = &routes->remotes[i];
        remote->transport = told->transport;
        for (size_t j = 0; j < MIN(told->n_addresses, RAIL_ADDRESSES_MAX); j++)
            remote->address_count +=
                endpoint_parse(told->addresses[j], &remote->addresses[remote->address_count]);
    }
}

const union endpoint *route_source(const struct node *node, struct route route)
{
    return &node->verbs->rails[route.rail].endpoints[route.address];
}

const union endpoint *route_target(const struct routes *routes, struct route route)
{
    return &routes->remotes[route.remote_rail].addresses[route.remote_address];
}

static uint64_t bit_of(struct route route)
{
    return 1ULL << (route.remote_rail * RAIL_ADDRESSES_MAX + route.remote_address);
}

void routes_mark(struct routes *routes, struct route route, bool tried)
{
    uint64_t *word = &routes->tried[route.rail][route.address];
    *word = tried ? *word | bit_of(route) : *word & ~bit_of(route);
}

void routes_forget_tries(struct routes *routes)
{
    memset(routes->tried, 0, sizeof(routes->tried));
}

/* Higher the fewer bits follow the common prefix, which compares across families; 0 if these differ. */
static int closeness(const union endpoint *a, const union endpoint *b)
{
    int common = endpoint_common_bits(a, b);
    return common < 0 ? 0 : 129 - (endpoint_bits(a) - common);
}

/* Looks for a route between the two rails that beats score. */
static void improve(const struct routes *routes, const struct node *node, struct route route, int *score,
                    struct route *best)
{
    const struct rail *rail = &node->verbs->rails[route.rail];
    const struct remote_rail *remote = &routes->remotes[route.remote_rail];
    if (rail->transport != remote->transport)
        return;
    for (unsigned i = 0; i < rail->address_count * remote->address_count; i++) {
        route.address = i / remote->address_count;
        route.remote_address = i % remote->address_count;
        int match = closeness(route_source(node, route), route_target(routes, route));
        if (match > *score && !(routes->tried[route.rail][route.address] & bit_of(route))) {
            *score = match;
            *best = route;
        }
    }
}

bool routes_best(const struct routes *routes, const struct node *node, unsigned rails, unsigned remote_rails,
                 struct route *best)
{
    int score = 0;
    for (unsigned i = 0; i < node->rail_count; i++)
        for (unsigned j = 0; j < routes->remote_count; j++)
            if ((rails >> i & 1) && (remote_rails >> j & 1))
                improve(routes, node, (struct route){.rail = i, .remote_rail = j}, &score, best);
    return score > 0;
}
