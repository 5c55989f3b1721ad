#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/base/log.h"
#include "daemon/control/client.h"
#include "daemon/control/json.h"
#include "daemon/monitor/monitor.h"
#include "daemon/peers/address.h"

#define KEPT 256

struct incident {
    const struct listening *socket;
    uint64_t client, request, bytes, count;
    pid_t pid;
    uid_t uid;
    unsigned op;
    struct ring_result result;
    char job[sizeof(((struct client *)0)->job)], peer[ADDRESS_MAX];
};

struct incidents {
    uint64_t count;
    struct incident at[KEPT];
};

/* Apart, so that a flood of one kind does not push out the other. */
struct recent {
    struct incidents slow, failed;
};

/* A client that fails in the same way again and again takes one place. */
static struct incident *place_for(struct incidents *incidents, const struct client *client, unsigned cause)
{
    struct incident *last = &incidents->at[(incidents->count + KEPT - 1) % KEPT];
    if (cause && last->client == client->id && last->result.cause == cause)
        return last;
    struct incident *place = &incidents->at[incidents->count++ % KEPT];
    place->count = 0;
    return place;
}

void recent_note(const struct client *client, const struct ring_request *request,
                 const struct ring_result *result, uint32_t count, const char *peer)
{
    struct monitor *monitor = client->node->monitor;
    /* A watch is meant to wait, and a cancel was asked for. */
    if (result->cause == CAUSE_CANCELLED || (!result->cause && request->op == RING_WATCH))
        return;
    if (!monitor->recent && !(monitor->recent = calloc(1, sizeof(*monitor->recent))))
        return;
    struct incident *incident =
        place_for(result->cause ? &monitor->recent->failed : &monitor->recent->slow, client, result->cause);
    *incident = (struct incident){client->arrived_on,      client->id,  request->id, request->size,
                                  incident->count + count, client->pid, client->uid, request->op,
                                  .result = *result};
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
    for (uint64_t i = incidents->count - MIN(incidents->count, KEPT); i < incidents->count; i++) {
        const struct incident *incident = &incidents->at[i % KEPT];
        if (!viewer || tenant_may_see_user(viewer, incident->socket, incident->uid))
            json_array_append_new(rows, describe(node, incident));
    }
    return rows;
}

json_t *recent_report(struct node *node, const struct tenant *viewer)
{
    const struct recent *recent = node->monitor->recent;
    return json_pack("{so so}", "slow", recent ? list(node, &recent->slow, viewer) : json_array(), "failed",
                     recent ? list(node, &recent->failed, viewer) : json_array());
}
