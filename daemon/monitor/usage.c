#include "daemon/control/client.h"
#include "daemon/control/json.h"
#include "daemon/control/listener.h"
#include "daemon/monitor/monitor.h"
#include "daemon/peers/link.h"
#include "daemon/rails/nics.h"
#include "proto/hash.h"

/* Of each kind: the report is made under the lock, and labels cost a scraper memory. */
#define ROWS_MAX 1024

struct totals {
    uint64_t clients, requests, failed_requests, bytes, in_flight;
};

struct job {
    struct job_key {
        const struct listening *socket;
        uint64_t uid;
        char label[sizeof(((struct client *)0)->job)];
    } key;
    struct row row;
    struct totals retired, now;
    bool busy; /* it had clients at the latest report */
    UT_hash_handle hh;
};

static void add_client(struct totals *totals, const struct client *client)
{
    totals->requests += client->requests;
    totals->failed_requests += client->failed_requests;
    totals->bytes += client->bytes;
}

static void forget(struct monitor *monitor, struct job *job)
{
    HASH_DEL(monitor->jobs, job); // NOLINT(clang-analyzer-*): it cannot follow uthash
    rows_remove(&monitor->job_rows, &job->row);
    free(job);
}

/* A job with clients gives way only to another tenant's. */
static bool make_room(struct monitor *monitor, const struct client *client)
{
    struct row_owner *giver = rows_giver(&monitor->job_rows, client);
    list_for_each (struct job, job, &giver->rows, row.in_owner) {
        if (!job->busy) {
            forget(monitor, job);
            return true;
        }
    }
    if (giver == rows_of(&monitor->job_rows, client))
        return false;
    forget(monitor, container_of(giver->rows.prev, struct job, row.in_owner));
    return true;
}

/* Returns NULL if there is none and, with add, no room either. */
static struct job *job_of(const struct client *client, bool add)
{
    struct monitor *monitor = client->node->monitor;
    struct job_key key = {client->arrived_on, client->uid, ""};
    memcpy(key.label, client->job, strlen(client->job));
    struct job *job;
    // NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): the key has no padding
    HASH_FIND(hh, monitor->jobs, &key, sizeof(key), job);
    if (job || !add || (HASH_COUNT(monitor->jobs) >= ROWS_MAX && !make_room(monitor, client)) ||
        !(job = calloc(1, sizeof(*job))))
        return job;
    job->key = key;
    HASH_ADD(hh, monitor->jobs, key, sizeof(key), job);
    if (job->hh.tbl && rows_add(&monitor->job_rows, &job->row, client))
        return job;
    if (job->hh.tbl)
        HASH_DEL(monitor->jobs, job);
    free(job);
    return NULL;
}

void usage_retire(const struct client *client)
{
    struct job *job = client->requests ? job_of(client, true) : NULL;
    if (job)
        add_client(&job->retired, client);
}

void usage_close(struct node *node)
{
    while (node->monitor->jobs)
        forget(node->monitor, node->monitor->jobs);
}

/* Known jobs are marked first, so that a new one takes the place of none that has clients. */
static void sum_jobs(struct node *node)
{
    for (struct job *job = node->monitor->jobs; job; job = job->hh.next) {
        job->now = job->retired;
        job->busy = false;
    }
    list_for_each (struct client, client, &node->clients, in_node) {
        struct job *job = client->intake.rings ? job_of(client, false) : NULL;
        if (job)
            job->busy = true;
    }
    const struct tenant *full = NULL;
    list_for_each (struct client, client, &node->clients, in_node) {
        if (!client->intake.rings)
            continue;
        struct job *job = job_of(client, client->tenant != full);
        if (!job) {
            full = client->tenant;
            continue;
        }
        job->busy = true;
        job->now.clients++;
        job->now.in_flight += client->intake.running_count;
        add_client(&job->now, client);
    }
}

static json_t *with_totals(json_t *row, const struct totals *totals)
{
    json_set_number(row, "requests", totals->requests);
    json_set_number(row, "failed_requests", totals->failed_requests);
    json_set_number(row, "bytes", totals->bytes);
    json_set_number(row, "requests_in_flight", totals->in_flight);
    return row;
}

static json_t *list_jobs(struct node *node, const struct tenant *viewer)
{
    json_t *rows = json_array();
    sum_jobs(node);
    for (const struct job *job = node->monitor->jobs; job; job = job->hh.next) {
        if (viewer && !tenant_may_see_user(viewer, job->key.socket, (uid_t)job->key.uid))
            continue;
        json_t *row =
            json_pack("{ss sI ss sI}", "job", job->key.label, "uid", (json_int_t)job->key.uid, "socket_name",
                      job->key.socket->name, "clients", (json_int_t)job->now.clients);
        json_array_append_new(rows, with_totals(row, &job->now));
    }
    return rows;
}

static json_t *list_clients(struct node *node, const struct tenant *viewer, uint64_t *omitted)
{
    json_t *rows = json_array();
    list_for_each (struct client, client, &node->clients, in_node) {
        if (!client->intake.rings || (viewer && !tenant_may_see(viewer, client->tenant)))
            continue;
        if (json_array_size(rows) == ROWS_MAX) {
            ++*omitted;
            continue;
        }
        struct totals totals = {.in_flight = client->intake.running_count};
        add_client(&totals, client);
        json_t *row =
            json_pack("{sI si sI ss ss}", "client", (json_int_t)client->id, "pid", (int)client->pid, "uid",
                      (json_int_t)client->uid, "job", client->job, "tenant", client->tenant->name);
        json_array_append_new(rows, with_totals(row, &totals));
    }
    return rows;
}

static json_t *list_peers(struct node *node, uint64_t *omitted)
{
    json_t *rows = json_array();
    list_for_each (struct link, link, &node->links, in_node) {
        if (json_array_size(rows) == ROWS_MAX) {
            ++*omitted;
            continue;
        }
        json_t *row = json_pack("{so so sb}", "peer", json_text_or_null(link->address), "node",
                                json_node_name(&link->id), "up", link->state == LINK_UP);
        json_set_number(row, "bytes_sent", link->traffic.sent);
        json_set_number(row, "bytes_received", link->traffic.received);
        json_array_append_new(rows, row);
    }
    return rows;
}

json_t *usage_report(struct node *node, const struct tenant *viewer)
{
    uint64_t omitted = 0;
    json_t *report = json_pack("{so so so so}", "jobs", list_jobs(node, viewer), "clients",
                               list_clients(node, viewer, &omitted), "peers", list_peers(node, &omitted),
                               "rails", nics_report(node));
    json_object_set_new(report, "visitors",
                        !viewer || viewer->socket->admin ? visits_report(node) : json_array());
    json_set_number(report, "omitted", omitted);
    json_set_number(report, "started_ns", node->started);
    json_set_number(report, "clock_ns", node->now);
    return report;
}
