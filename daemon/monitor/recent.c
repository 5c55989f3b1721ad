#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/base/log.h"
#include "daemon/control/client.h"
#include "daemon/control/json.h"
#include "daemon/monitor/monitor.h"
#include "daemon/monitor/rows.h"
#include "daemon/peers/address.h"

#define KEPT 256

struct incident {
    struct row row;
    struct list in_time;
    uint64_t client, request, bytes, count;
    pid_t pid;
    unsigned op;
    struct ring_result result;
    char job[sizeof(((struct client *)0)->job)], peer[ADDRESS_MAX];
};

struct incidents {
    struct rows rows;
    struct list all; /* oldest first */
};

/* Apart, so that a flood of one kind does not push out the other. */
struct recent {
    struct incidents slow, failed;
};

static void forget(struct incidents *incidents, struct incident *incident)
{
    rows_remove(&incidents->rows, &incident->row);
    list_remove(&incident->in_time);
    free(incident);
}

/* A client that fails in the same way again and again takes one place. Returns NULL when out of memory. */
static struct incident *place_for(struct incidents *incidents, const struct client *client, unsigned cause)
{
    struct incident *last = container_of(incidents->all.prev, struct incident, in_time);
    if (cause && incidents->rows.count && last->client == client->id && last->result.cause == cause)
        return last;
    if (incidents->rows.count == KEPT)
        forget(incidents,
               container_of(rows_giver(&incidents->rows, client)->rows.next, struct incident, row.in_owner));

    struct incident *place = calloc(1, sizeof(*place));
    if (!place || !rows_add(&incidents->rows, &place->row, client)) {
        free(place);
        return NULL;
    }
    list_append(&incidents->all, &place->in_time);
    return place;
}

static struct recent *recent_new(void)
{
    struct recent *recent = calloc(1, sizeof(*recent));
    if (recent) {
        list_init(&recent->slow.all);
        list_init(&recent->failed.all);
    }
    return recent;
}

void recent_close(struct node *node)
{
    struct recent *recent = node->monitor->recent;
    if (!recent)
        return;
    list_for_each (struct incident, incident, &recent->slow.all, in_time)
        forget(&recent->slow, incident);
    list_for_each (struct incident, incident, &recent->failed.all, in_time)
        forget(&recent->failed, incident);
    free(recent);
}

void recent_note(const struct client *client, const struct ring_request *request,
                 const struct ring_result *result, uint32_t count, const char *peer)
{
    struct monitor *monitor = client->node->monitor;
    /* A watch is meant to wait, and a cancel was asked for. */
    if (result->cause == CAUSE_CANCELLED || (!result->cause && request->op == RING_WATCH))
        return;
    if (!monitor->recent && !(monitor->recent = recent_new()))
        return;
    struct incident *incident =
        place_for(result->cause ? &monitor->recent->failed : &monitor->recent->slow, client, result->cause);
    if (!incident)
        return;
    *incident = (struct incident){incident->row, incident->in_time, client->id,
                                  request->id,   request->size,     incident->count + count,
                                  client->pid,   request->op,       .result = *result};
    memcpy(incident->job, client->job, sizeof(incident->job));
    memccpy(incident->peer, peer ? peer : "", '\0', sizeof(incident->peer) - 1);

    struct log_fields fields = *LOG_CLIENT(client);
    fields.peer = peer;
    log_with(LOG_LEVEL_DEBUG, &fields, "request %llu of client %llu: %s", (unsigned long long)request->id,
             (unsigned long long)client->id, result->cause ? cause_text(result->cause) : "slow");
}

static json_t *describe(const struct node *node, const struct incident *incident)
{
    const struct ring_result *result = &incident->result;
    const char *kind = incident->op == RING_COPY     ? "copy"
                       : incident->op == RING_ATOMIC ? "atomic"
                       : incident->op == RING_WATCH  ? "watch"
                                                     : "other";
    json_t *row =
        json_pack("{sf sf ss ss so so ss? ss?}", "age_s",
                  (double)(node->now - MIN(result->finished, node->now)) / SECOND, "took_ms",
                  (double)(result->finished - result->started) / MILLISECOND, "job", incident->job, "kind",
                  kind, "path", json_path(result->path), "peer", json_text_or_null(incident->peer), "errno",
                  result->cause ? strerrorname_np(-result->status) : NULL, "error",
                  result->cause ? cause_text(result->cause) : NULL);
    json_set_number(row, "client", incident->client);
    json_set_number(row, "pid", (uint64_t)incident->pid);
    json_set_number(row, "request", incident->request);
    json_set_number(row, "count", incident->count);
    json_set_number(row, "bytes", incident->bytes);
    return row;
}

static json_t *list(const struct node *node, const struct incidents *incidents, const struct tenant *viewer)
{
    json_t *rows = json_array();
    list_for_each (struct incident, incident, &incidents->all, in_time)
        if (!viewer || tenant_may_see_user(viewer, incident->row.owner->socket, incident->row.owner->uid))
            json_array_append_new(rows, describe(node, incident));
    return rows;
}

json_t *recent_report(struct node *node, const struct tenant *viewer)
{
    const struct recent *recent = node->monitor->recent;
    return json_pack("{so so}", "slow", recent ? list(node, &recent->slow, viewer) : json_array(), "failed",
                     recent ? list(node, &recent->failed, viewer) : json_array());
}
