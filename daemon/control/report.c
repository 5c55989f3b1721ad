/* What gpurdmactl shows, as JSON. */
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/channels/gpu/gpu.h"
#include "daemon/channels/verbs/verbs.h"
#include "daemon/control/call.h"
#include "daemon/control/json.h"
#include "daemon/control/listener.h"
#include "daemon/control/socket.h"
#include "daemon/engine/trace.h"
#include "daemon/monitor/monitor.h"
#include "daemon/planner/explain.h"
#include "daemon/rails/nics.h"

#define CLIENT_PINGS_MAX 16U  /* each takes descriptors */
#define REGION_ROWS_MAX 4096U /* the report is made under the lock */

/* A call that is answered when somebody else has done their part. */
struct inquiry {
    struct client *client;
    uint64_t serial;
    json_t *report;
    struct agent_call listing;
    struct ping ping;
};

static uint64_t list_length(const struct list *list)
{
    uint64_t length = 0;
    for (const struct list *entry = list->next; entry != list; entry = entry->next)
        length++;
    return length;
}

/* Null for none. */
static json_t *soft_limit(int resource)
{
    struct rlimit limit;
    return getrlimit(resource, &limit) || limit.rlim_cur == RLIM_INFINITY
               ? json_null()
               : json_integer((json_int_t)limit.rlim_cur);
}

static json_t *describe_setup(const struct node *node, const struct tenant *viewer)
{
    bool is_operator = !viewer || viewer->socket->admin;
    return json_pack("{so so ss s{so so}}", "key_file",
                     json_text_or_null(is_operator ? node->options.key_file : NULL), "metrics_listen",
                     json_text_or_null(exporter_address(node->monitor->exporter)), "log_level",
                     log_level_names[log_level()], "limits", "locked_bytes", soft_limit(RLIMIT_MEMLOCK),
                     "descriptors", soft_limit(RLIMIT_NOFILE));
}

json_t *report_status(struct node *node, const struct tenant *viewer)
{
    uint64_t clients = 0, regions = 0, in_flight = 0, peers = 0;
    list_for_each (struct client, client, &node->clients, in_node) {
        clients += client->intake.rings != NULL;
        regions += client->unreleased;
        in_flight += client->intake.running_count;
    }
    list_for_each (struct link, link, &node->links, in_node)
        peers += link->state == LINK_UP;
    json_t *counters = json_object();
#define SET_COUNTER(name) json_set_number(counters, #name, node->counters.name);
    COUNTERS(SET_COUNTER)
#undef SET_COUNTER

    const struct staging *pool = node->pool;
    json_t *status =
        json_pack("{ss so si so so so}", "version", GPURDMA_VERSION, "node", json_node_name(&node->id), "pid",
                  (int)getpid(), "socket", json_text_or_null(node->options.socket), "listen",
                  json_text_or_null(node->listen), "advertise", json_text_or_null(node->advertise));
    json_set_number(status, "uptime_s", (node->now - node->started) / SECOND);
    json_set_number(status, "clients", clients);
    json_set_number(status, "regions", regions);
    json_set_number(status, "grants", node->registry->open_count);
    json_set_number(status, "peers", peers);
    json_set_number(status, "rdma_rails", node->rail_count);
    json_set_number(status, "requests_in_flight", in_flight);
    json_object_update_new(status, describe_setup(node, viewer));
    json_object_set_new(status, "agent", agent_report(node));
    json_object_set_new(status, "staging",
                        json_pack("{sI sI}", "bytes", (json_int_t)(pool->region ? pool->region->size : 0),
                                  "in_use_bytes", (json_int_t)pool->slots_in_use * pool->slot_bytes));
    json_object_set_new(status, "counters", counters);
    return status;
}

static json_t *report_clients(struct node *node, const struct tenant *viewer)
{
    json_t *rows = json_array();
    list_for_each (struct client, client, &node->clients, in_node) {
        if (!client->intake.rings || !tenant_may_see(viewer, client->tenant))
            continue;
        json_t *row = json_pack("{sI si sI ss}", "client", (json_int_t)client->id, "pid", (int)client->pid,
                                "uid", (json_int_t)client->uid, "job", client->job);
        json_set_number(row, "regions", client->handles.own_count);
        json_set_number(row, "attached", client->handles.attached_count);
        json_set_number(row, "grants", list_length(&client->grants));
        json_set_number(row, "requests_in_flight", client->intake.running_count);
        json_set_number(row, "requests", client->requests);
        json_set_number(row, "failed_requests", client->failed_requests);
        json_set_number(row, "bytes", client->bytes);
        json_array_append_new(rows, row);
    }
    return json_pack("{so}", "clients", rows);
}

static json_t *describe_region(const struct region *region)
{
    return json_pack("{sI sI sI ss so ss sI}", "client", (json_int_t)region->client->id, "handle",
                     (json_int_t)region->handle, "bytes", (json_int_t)region->size, "memory",
                     memory_kind(region), "ways", json_bit_names(region->ways, way_name), "why",
                     region->why ? region->why : "", "grants", (json_int_t)list_length(&region->memberships));
}

static json_t *report_regions(struct node *node, const struct tenant *viewer)
{
    json_t *rows = json_array();
    uint64_t count = 0;
    list_for_each (struct client, client, &node->clients, in_node) {
        if (!tenant_may_see(viewer, client->tenant))
            continue;
        count += client->handles.own_count;
        for (uint32_t number = 1;
             number < client->handles.capacity && json_array_size(rows) < MIN(count, REGION_ROWS_MAX);
             number++) {
            const struct handle *handle = handle_find(&client->handles, number);
            if (handle && handle->own)
                json_array_append_new(rows, describe_region(handle->own));
        }
    }
    return json_pack("{so sI}", "regions", rows, "omitted", (json_int_t)(count - json_array_size(rows)));
}

static json_t *describe_lanes(struct link *link)
{
    json_t *rows = json_array();
    for (struct lane *lane = link_next_lane(link, NULL); lane; lane = link_next_lane(link, lane)) {
        if (link->state != LINK_UP || !link->rails[lane->rail].paired)
            continue;
        json_array_append_new(rows,
                              json_pack("{ss so ss ss}", "channel", channel_name(lane->channel), "rail",
                                        json_string(link->node->nics->at[lane->rail].name), "priority",
                                        priority_name(lane->priority), "state", lane->up ? "up" : "down"));
    }
    return rows;
}

static json_t *report_peers(struct node *node, const struct tenant *viewer)
{
    (void)viewer;
    static const char *const states[] = {
        [LINK_DOWN] = "down", [LINK_CONNECTING] = "connecting", [LINK_UP] = "up"};
    json_t *rows = json_array();
    list_for_each (struct link, link, &node->links, in_node) {
        bool failed = link->state != LINK_UP && link->failure.cause;
        json_array_append_new(rows,
                              json_pack("{so so ss so so}", "node", json_node_name(&link->id), "address",
                                        json_text_or_null(link->address), "state", states[link->state],
                                        "error", json_text_or_null(failed ? link->failure.text : NULL),
                                        "connections", describe_lanes(link)));
    }
    return json_pack("{so}", "peers", rows);
}

static json_t *report_graph(struct node *node, const struct tenant *viewer)
{
    (void)viewer;
    return graph_report(node);
}

static json_t *report_rails(struct node *node, const struct tenant *viewer)
{
    (void)viewer;
    return json_pack("{so}", "rails", nics_report(node));
}

static json_t *report_tenants(struct node *node, const struct tenant *viewer)
{
    (void)node;
    return tenants_report(viewer);
}

static json_t *report_metrics(struct node *node, const struct tenant *viewer)
{
    char *text = metrics_text(node, viewer);
    json_t *report = json_pack("{ss}", "text", text);
    free(text);
    return report;
}

static char *print_and_free(json_t *report)
{
    char *text = json_dumps(report, JSON_COMPACT);
    json_decref(report);
    return text;
}

static void reply_and_free(struct client *client, uint64_t serial, char *text)
{
    Ctl__Reply reply = CTL__REPLY__INIT;
    if ((reply.json = text))
        reply_send(client, serial, &reply);
    else
        reply_cause(client, serial, CAUSE_NO_MEMORY);
    free(text);
}

void reply_report(struct client *client, uint64_t serial, json_t *report)
{
    reply_and_free(client, serial, print_and_free(report));
}

/* The engine need not wait while a long report is printed. */
static void reply_topic(const struct call *call, json_t *report)
{
    node_unlock(call->client->node);
    char *text = print_and_free(report);
    node_lock(call->client->node);
    reply_and_free(call->client, call->serial, text);
}

static struct inquiry *start_inquiry(const struct call *call, json_t *report)
{
    struct inquiry *inquiry = report ? calloc(1, sizeof(*inquiry)) : NULL;
    if (!inquiry) {
        json_decref(report);
        reply_cause(call->client, call->serial, CAUSE_NO_MEMORY);
        return NULL;
    }
    inquiry->client = client_ref(call->client);
    inquiry->client->pending_count++;
    inquiry->serial = call->serial;
    inquiry->report = report;
    return inquiry;
}

static void end_inquiry(struct inquiry *inquiry, const struct failure *failure)
{
    inquiry->client->pending_count--;
    if (failure) {
        reply_failure(inquiry->client, inquiry->serial, failure);
        json_decref(inquiry->report);
    } else {
        reply_report(inquiry->client, inquiry->serial, inquiry->report);
    }
    client_unref(inquiry->client);
    free(inquiry);
}

static void after_listing(struct agent_call *call)
{
    end_inquiry(container_of(call, struct inquiry, listing), NULL);
}

static void report_devices(const struct call *call)
{
    struct inquiry *inquiry = start_inquiry(call, json_object());
    if (!inquiry)
        return;
    verbs_report(call->client->node, inquiry->report);
    inquiry->listing.done = after_listing;
    agent_list_gpus(call->client->node, inquiry->report, &inquiry->listing);
}

void call_report(const struct call *call)
{
    static const struct {
        const char *name;
        json_t *(*make)(struct node *node, const struct tenant *viewer);
    } topics[] = {{"status", report_status}, {"clients", report_clients}, {"regions", report_regions},
                  {"peers", report_peers},   {"trace", trace_report},     {"transfers", report_transfers},
                  {"graph", report_graph},   {"rails", report_rails},     {"tenants", report_tenants},
                  {"usage", usage_report},   {"recent", recent_report},   {"metrics", report_metrics}};

    const char *topic = call->body->report->topic;
    for (size_t i = 0; i < ARRAY_SIZE(topics); i++) {
        if (strcmp(topic, topics[i].name) == 0) {
            reply_topic(call, topics[i].make(call->client->node, call->client->tenant));
            return;
        }
    }
    struct failure failure;
    failure_set(&failure, CAUSE_VERSION, "gpurdmad %s has no such report; upgrade it", GPURDMA_VERSION);
    if (strcmp(topic, "devices") == 0)
        report_devices(call);
    else if (strcmp(topic, "names") == 0)
        reply_topic(call, names_report(call->client));
    else
        reply_failure(call->client, call->serial, &failure);
}

static void after_ping(struct ping *ping)
{
    struct inquiry *inquiry = container_of(ping, struct inquiry, ping);
    json_object_set_new(inquiry->report, "node", json_node_name(&ping->node));
    json_object_set_new(inquiry->report, "round_trip_us", json_real((double)ping->round_trip / MICROSECOND));
    json_object_set_new(inquiry->report, "channels", json_bit_names(ping->channels, channel_name));
    end_inquiry(inquiry, ping->failure.cause ? &ping->failure : NULL);
}

void call_ping(const struct call *call)
{
    if (call->client->pending_count >= CLIENT_PINGS_MAX) {
        reply_limit(call, CLIENT_PINGS_MAX, "calls under way when it pings", "wait for some");
        return;
    }
    const char *address = call->body->ping->address;
    struct inquiry *inquiry = start_inquiry(call, json_pack("{so}", "address", json_text_or_null(address)));
    if (!inquiry)
        return;
    inquiry->ping.done = after_ping;
    peers_ping(call->client->node, address, &inquiry->ping);
}
