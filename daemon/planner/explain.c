#include "daemon/planner/explain.h"

#include "daemon/control/json.h"
#include "daemon/planner/planner.h"
#include "daemon/planner/stripes.h"

#define ALTERNATIVES_SHOWN 4

struct hop_view {
    const struct channel *channel;
    const char *from, *to;
    bool on_peer;
};

static const char *slot_name(const struct channel *staging)
{
    return staging == &staged_channel ? "bounce slot" : "pool slot";
}

static struct hop_view view_hop(const struct plan_query *query, const struct plan *plan, enum hop hop)
{
    const char *from = plan->before ? slot_name(plan->before) : "source";
    const char *to = plan->after ? slot_name(plan->after) : "destination";
    if (hop == HOP_BEFORE)
        return (struct hop_view){plan->before, "source", from, query->src->remote};
    if (hop == HOP_AFTER)
        return (struct hop_view){plan->after, to, "destination", query->dst->remote};
    return (struct hop_view){plan->middle, from, to, false};
}

static json_t *microseconds(double ns)
{
    return json_real(ns / (double)MICROSECOND);
}

static json_t *describe_hops(const struct plan_query *query, const struct candidate *candidate)
{
    json_t *hops = json_array();
    for (enum hop hop = 0; hop < HOP_COUNT; hop++) {
        struct hop_view view = view_hop(query, &candidate->plan, hop);
        if (view.channel)
            json_array_append_new(hops,
                                  json_pack("{ss ss ss sb so}", "channel", channel_name(view.channel->id),
                                            "from", view.from, "to", view.to, "on_peer", view.on_peer,
                                            "chunk_us", microseconds(candidate->estimate.hop_ns[hop])));
    }
    return hops;
}

/* The channel that packs a side, or NULL. A copy into a slot packs whatever is scattered. */
static const char *packer(const struct plan_query *query, const struct plan *plan, bool source)
{
    const struct channel *staging = source ? plan->before : plan->after;
    bool scattered = (source ? query->src_piece_bytes : query->dst_piece_bytes) < query->size;
    bool packed = source ? plan->pack_src : plan->pack_dst;
    if (packed || staging == &memcpy_channel || (scattered && staging == &staged_channel))
        return channel_name((staging ? staging : plan->middle)->id);
    return NULL;
}

static json_t *describe_candidate(const struct plan_query *query, const struct candidate *candidate)
{
    const struct plan *plan = &candidate->plan;
    double ns = candidate->estimate.ns;
    return json_pack("{so ss? ss? sI so sf}", "path", json_path(plan->path), "source_packed_by",
                     packer(query, plan, true), "destination_packed_by", packer(query, plan, false),
                     "chunk_bytes", (json_int_t)plan->chunk_bytes, "estimated_us", microseconds(ns),
                     "estimated_mib_per_s", (double)query->size / (double)MIB * (double)SECOND / ns);
}

static json_t *describe_bottleneck(const struct estimate *estimate)
{
    static const char *const names[RESOURCE_COUNT] = {"engine", "NIC", "GPU", "library thread", "disk"};
    if (estimate->waits_for_latency)
        return json_string("latency");
    return json_sprintf("%s %s", estimate->busiest_on_peer ? "the peer's" : "this node's",
                        names[estimate->busiest]);
}

static json_t *describe_side(const struct region *region, uint64_t piece_bytes)
{
    return json_pack("{ss sb so sI ss}", "memory", memory_kind(region), "remote", region->remote, "ways",
                     json_bit_names(region->ways, way_name), "piece_bytes", (json_int_t)piece_bytes, "why",
                     region->why ? region->why : "");
}

static void give_side_reasons(json_t *reasons, const struct plan_query *query, const struct plan *plan,
                              bool source)
{
    const char *side = source ? "source" : "destination";
    const struct region *region = source ? query->src : query->dst;
    const struct channel *staging = source ? plan->before : plan->after;
    unsigned forcing = source ? COPY_PACK_SRC : COPY_PACK_DST;
    unsigned forbidding = source ? COPY_NO_PACK_SRC : COPY_NO_PACK_DST;
    bool scattered = (source ? query->src_piece_bytes : query->dst_piece_bytes) < query->size;
    bool packed = packer(query, plan, source);

    if (staging && !(region->ways & plan_reach(plan->middle)))
        json_array_append_new(reasons,
                              json_sprintf("%s cannot reach the %s, so it passes through a %s",
                                           channel_name(plan->middle->id), side, slot_name(staging)));
    if (query->flags & (packed ? forcing : forbidding))
        json_array_append_new(reasons, json_sprintf("the copy's flags ask that the %s %s packed", side,
                                                    packed ? "be" : "not be"));
    else if (scattered && plan->middle != &memcpy_channel && staging != &staged_channel &&
             !(region->ways & WAY_FILE))
        json_array_append_new(reasons,
                              json_sprintf("the %s's pieces cost less %s", side,
                                           packed ? "packed than one by one" : "one by one than packed"));
}

static void give_reasons(json_t *reasons, const struct plan_query *query, const struct plan *plan,
                         size_t count)
{
    json_array_append_new(reasons, count == 1
                                       ? json_string("it is the only plan that the regions and options allow")
                                       : json_sprintf("it has the lowest estimate of %zu plans", count));
    if (query->require || query->avoid)
        json_array_append_new(reasons, json_string("the copy's options require or avoid channels"));
    if (plan->middle == &tcp_channel && !(query->networks & CHANNEL_VERBS))
        json_array_append_new(
            reasons,
            json_string(
                "no RDMA rail is paired with the peer, or all are drained; see 'gpurdmactl devices'"));
    if (plan_is_zero_copy(query, plan))
        json_array_append_new(reasons, json_string("TCP sends the requester's own pages without a copy"));
    give_side_reasons(reasons, query, plan, true);
    give_side_reasons(reasons, query, plan, false);
    if (query->chunk_bytes)
        json_array_append_new(reasons, json_string(query->chunk_bytes == plan->chunk_bytes
                                                       ? "the copy's options set the chunk size"
                                                       : "the chunk size is the most that the path allows"));
}

static bool has_measured_cost(const struct costs *costs, const struct channel *channel)
{
    for (enum cost_term term = 0; term < COST_TERMS; term++)
        if (cost_is_measured(costs, channel->id, term))
            return true;
    return false;
}

static const char *cost_origin(const struct costs *costs, const struct plan *plan)
{
    const struct channel *hops[] = {plan->before, plan->middle, plan->after};
    bool measured = false, assumed = false;
    for (size_t i = 0; i < ARRAY_SIZE(hops); i++)
        if (hops[i])
            *(has_measured_cost(costs, hops[i]) ? &measured : &assumed) = true;
    return !measured ? "defaults" : assumed ? "partly measured" : "measured";
}

/* The search is that of plan_copy, and the figures are for the exact sizes. */
static bool add_plans(json_t *explanation, const struct costs *costs, const struct plan_query *query)
{
    struct candidate candidates[CANDIDATES_MAX];
    struct plan_query rounded = plan_query_rounded(query);
    size_t count = plan_search(costs, &rounded, candidates);
    if (!count)
        return false;
    json_t *alternatives = json_array();
    for (size_t i = 0; i < MIN(count, 1 + ALTERNATIVES_SHOWN); i++) {
        plan_estimate(costs, query, &candidates[i].plan, &candidates[i].estimate);
        if (i)
            json_array_append_new(alternatives, describe_candidate(query, &candidates[i]));
    }
    const struct candidate *best = &candidates[0];
    json_t *plan = describe_candidate(query, best);
    json_object_set_new(plan, "hops", describe_hops(query, best));
    json_object_set_new(plan, "chunks_in_flight", json_integer(best->estimate.in_flight));
    json_object_set_new(plan, "bottleneck", describe_bottleneck(&best->estimate));
    json_object_set_new(plan, "costs", json_string(cost_origin(costs, &best->plan)));
    json_object_set_new(explanation, "plan", plan);
    json_object_set_new(explanation, "alternatives", alternatives);
    give_reasons(json_object_get(explanation, "reasons"), query, &best->plan, count);
    if (query->link)
        stripes_explain(plan, json_object_get(explanation, "reasons"), &best->plan, query);
    return true;
}

json_t *plan_explain(const struct node *node, const struct plan_query *query, uint64_t copy_bytes,
                     enum cause *cause)
{
    json_t *explanation = json_pack(
        "{sI sI so so sn s[] s[]}", "bytes", (json_int_t)query->size, "copy_bytes", (json_int_t)copy_bytes,
        "source", describe_side(query->src, query->src_piece_bytes), "destination",
        describe_side(query->dst, query->dst_piece_bytes), "plan", "reasons", "alternatives");
    if (!explanation) {
        *cause = CAUSE_NO_MEMORY;
        return NULL;
    }
    json_t *reasons = json_object_get(explanation, "reasons");
    if (copy_bytes > query->size)
        json_array_append_new(reasons,
                              json_string("the copy spans several regions; this is its first pair, and "
                                          "each other pair is planned by itself"));
    if (!query->size) {
        json_array_append_new(reasons, json_string("a copy of no bytes needs no plan"));
    } else if (query->src->remote && query->dst->remote) {
        json_array_append_new(reasons,
                              json_string("both regions are on other nodes, so the source's daemon plans "
                                          "the copy; ask for the plan on that node"));
    } else if (!add_plans(explanation, planner_costs(node), query)) {
        json_decref(explanation);
        *cause = CAUSE_NO_PATH;
        return NULL;
    }
    return explanation;
}
