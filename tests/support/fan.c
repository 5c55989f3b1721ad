#include "tests/support/fan.h"

#include <stdlib.h>
#include <string.h>

#include "tests/support/check.h"
#include "tests/support/cleanup.h"
#include "tests/support/scene.h"

static const char *id_of(const struct fan_node *node)
{
    return json_text_at(daemon_report(node->daemon, "status"), "node");
}

static int compare_nodes(const void *a, const void *b)
{
    return strcmp(id_of(a), id_of(b));
}

struct fan *fan_new(struct fan_setting setting)
{
    const char *const *patient = WORDS("--peer-timeout", "20000", "--restart-wait", "40000");
    struct daemon_options options = {.verbs = setting.verbs, .arguments = setting.arguments ?: patient};
    struct fan *fan = scoped_alloc(sizeof(*fan));
    require(setting.nodes <= FAN_NODES_MAX);
    for (; fan->node_count < setting.nodes; fan->node_count++) {
        struct relay *wire = setting.wires ? relay_start() : NULL;
        fan->nodes[fan->node_count] =
            (struct fan_node){wire ? daemon_start_behind(wire, &options) : daemon_start(&options), wire};
    }
    qsort(fan->nodes, fan->node_count, sizeof(fan->nodes[0]), compare_nodes);
    fan->home = daemon_start(&options);
    fan->client = client_open(fan->home);
    fan->source = buffer_new(fan->client, setting.source, setting.size, NEAR_SEED);
    return fan;
}

struct fan_target *fan_add_token(struct fan *fan, const char *token)
{
    require(fan->count < FAN_TARGETS_MAX);
    struct fan_target *target = &fan->targets[fan->count++];
    *target = (struct fan_target){.token = token, .attached = attach(fan->client, token), .opts = *OPTS()};
    return target;
}

struct fan_target *fan_add(struct fan *fan, const struct daemon *daemon, enum memory kind)
{
    struct buffer *buffer = buffer_new(client_open(daemon), kind, fan->source->size, FAR_SEED);
    struct fan_target *target = fan_add_token(fan, share(buffer->region, GPURDMA_WRITE));
    target->buffer = buffer;
    return target;
}

void fan_add_to_each_node(struct fan *fan, enum memory kind)
{
    for (size_t i = 0; i < fan->node_count; i++)
        fan_add(fan, fan->nodes[i].daemon, kind);
}

void fan_start(struct fan *fan)
{
    struct gpurdma_layout src = {
        .size = sizeof(src), .region = fan->source->region, .bytes = fan->source->size};
    struct gpurdma_layout layouts[FAN_TARGETS_MAX];
    const struct gpurdma_layout *dsts[FAN_TARGETS_MAX];
    const struct gpurdma_copy_opts *opts[FAN_TARGETS_MAX];
    for (size_t i = 0; i < fan->count; i++) {
        layouts[i] = src;
        layouts[i].region = fan->targets[i].attached;
        dsts[i] = &layouts[i];
        opts[i] = &fan->targets[i].opts;
    }
    must(gpurdma_fan_out(dsts, fan->count, &src, opts, fan->requests));
}

void fan_start_stalled(struct fan *fan, size_t node)
{
    relay_stall_after(fan->nodes[node].wire, fan->source->size / 4);
    fan_start(fan);
    wait_until(relay_state(fan->nodes[node].wire).stalled);
}

void fan_expect_arrival(struct fan *fan, size_t target)
{
    struct gpurdma_completion done = completion_of(fan->client, fan->requests[target]);
    if (done.status != 0 || done.bytes != fan->source->size)
        fail_because("destination %zu got %lu bytes: %s", target, done.bytes, done.cause);
    require(done.context == fan->targets[target].opts.context);
    if (fan->targets[target].buffer)
        buffer_expect_all(fan->targets[target].buffer, NEAR_SEED);
}

void fan_expect_all_arrive(struct fan *fan)
{
    for (size_t i = 0; i < fan->count; i++)
        fan_expect_arrival(fan, i);
}
