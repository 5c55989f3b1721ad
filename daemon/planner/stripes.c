#include "daemon/planner/stripes.h"

#include "daemon/peers/link.h"

#define STRIPE_BYTES_LEAST (256 * KIB) /* that a copy is cut to for the sake of a rail */

unsigned plan_stripe(struct plan *plan, const struct plan_query *query, const struct link *link,
                     unsigned priority)
{
    if (query->size <= STRIPE_BYTES_MIN)
        return 1;
    unsigned count = (unsigned)__builtin_popcount(link_stripe_rails(link, plan->middle->id, priority));
    if (count > 1 && !query->chunk_bytes)
        plan->chunk_bytes =
            MIN(plan->chunk_bytes, roundup((query->size + count - 1) / count, STRIPE_BYTES_LEAST));
    return plan->chunk_bytes < STRIPE_BYTES_MIN || query->size <= plan->chunk_bytes ? 1 : MAX(count, 1);
}

static void give_rail_reasons(json_t *reasons, const struct link *link, unsigned channel)
{
    const struct nics *nics = link->node->nics;
    uint32_t used = link_stripe_rails(link, channel, PRIORITY_NORMAL);
    for (unsigned rail = 0; rail < nics->count; rail++) {
        const struct link_rail *end = &link->rails[rail];
        if (!end->paired || (nics->at[rail].channel != channel && channel == CHANNEL_VERBS))
            continue;
        const char *why = !end->lanes[PRIORITY_NORMAL].up     ? "is down"
                          : !link_rail_is_drained(link, rail) ? NULL
                          : used >> rail & 1                  ? "is drained, but there is no other way"
                                                              : "is drained";
        if (why)
            json_array_append_new(reasons, json_sprintf("rail %s %s", nics->at[rail].name, why));
    }
    if (channel == CHANNEL_TCP && used && link->rails[__builtin_ctz(used)].lanes[PRIORITY_NORMAL].encrypted)
        json_array_append_new(reasons, json_string("tcp-encryption is on, which costs a copy at each end"));
}

void stripes_explain(json_t *described, json_t *reasons, const struct plan *plan,
                     const struct plan_query *query)
{
    static const char *const distances[] = {"near", "same socket", "far"};
    const struct link *link = query->link;
    const struct nics *nics = link->node->nics;
    const struct region *own = query->src->remote ? query->dst : query->src;
    struct plan striped = *plan;
    unsigned count = plan_stripe(&striped, query, link, PRIORITY_NORMAL);
    json_t *rails = json_array();
    for (uint32_t left = link_stripe_rails(link, plan->middle->id, PRIORITY_NORMAL); left; left &= left - 1) {
        unsigned rail = (unsigned)__builtin_ctz(left);
        json_array_append_new(rails,
                              json_pack("{ss ss}", "name", nics->at[rail].name, "distance",
                                        distances[locality_distance(nics->locality, &own->home, rail)]));
    }
    json_object_set_new(described, "rails", rails);
    json_object_set_new(described, "chunk_bytes", json_integer(striped.chunk_bytes));
    if (count > 1)
        json_array_append_new(reasons, json_sprintf("the chunks are striped over %u rails, by how fast each "
                                                    "drains and how near it is; the estimate is for one",
                                                    count));
    give_rail_reasons(reasons, link, plan->middle->id);
}
