#include "daemon/channels/gpu/gpu.h"
#include "daemon/control/client.h"
#include "daemon/control/json.h"
#include "daemon/planner/explain.h"
#include "daemon/planner/planner.h"

static const struct channel *const channels[COST_CHANNELS] = {
    &memcpy_channel, &tcp_channel, &verbs_channel, &gpu_channel, &staged_channel, &file_channel};

static json_t *describe_memory(const struct node *node, unsigned way)
{
    json_int_t regions = 0, bytes = 0;
    list_for_each (struct client, client, &node->clients, in_node) {
        for (uint32_t number = 1; number < client->handles.capacity; number++) {
            const struct handle *handle = handle_find(&client->handles, number);
            if (!handle || !handle->own || !(handle->own->ways & way))
                continue;
            regions++;
            if (__builtin_add_overflow(bytes, handle->own->size, &bytes))
                bytes = INT64_MAX;
        }
    }
    return json_pack("{ss sI sI}", "way", way_name(way), "regions", regions, "bytes", bytes);
}

static bool is_usable(const struct node *node, const struct channel *channel)
{
    if (channel == &gpu_channel)
        return agent_is_available(node);
    if (channel == &verbs_channel)
        return *node->listen && node->rail_count;
    return channel != &tcp_channel || *node->listen;
}

static json_t *describe_channel(const struct node *node, const struct channel *channel)
{
    const struct costs *costs = planner_costs(node);
    json_t *values = json_object(), *measured = json_array();
    for (enum cost_term term = 0; term < COST_TERMS; term++) {
        if (cost_of(costs, channel->id, term) > 0)
            json_object_set_new(values, cost_term_name(term), json_real(cost_of(costs, channel->id, term)));
        if (cost_is_measured(costs, channel->id, term))
            json_array_append_new(measured, json_string(cost_term_name(term)));
    }
    return json_pack("{ss sb sb so so so}", "name", channel_name(channel->id), "usable",
                     is_usable(node, channel), "network", !!(channel->id & (CHANNEL_TCP | CHANNEL_VERBS)),
                     "reaches", json_bit_names(plan_reach(channel), way_name), "costs", values, "measured",
                     measured);
}

json_t *graph_report(struct node *node)
{
    json_t *memories = json_array(), *edges = json_array();
    for (unsigned way = WAY_SHARED; way <= WAY_FILE; way *= 2)
        json_array_append_new(memories, describe_memory(node, way));
    for (size_t i = 0; i < ARRAY_SIZE(channels); i++)
        json_array_append_new(edges, describe_channel(node, channels[i]));
    return json_pack("{so so}", "memories", memories, "channels", edges);
}
