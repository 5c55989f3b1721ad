#include "client-lib/lease.h"

#include <inttypes.h>
#include <search.h>
#include <stdlib.h>

#include "client-lib/submit.h"
#include "proto/shm.h"

static int compare_leases(const void *left, const void *right)
{
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

void leases_free(gpurdma_client *client)
{
    tdestroy(client->leases, free);
}

struct restating {
    gpurdma_client *client;
    int status;
};

static void restate_one(const void *node, VISIT visit, void *argument)
{
    struct restating *restating = argument;
    if ((visit != postorder && visit != leaf) || restating->status != 0)
        return;
    Ctl__OpenLease body = CTL__OPEN_LEASE__INIT;
    body.lease = **(uint64_t *const *)node;
    Ctl__Call call = CALL_OF(OPEN_LEASE, open_lease, &body);
    restating->status = call_start(restating->client, &call, NULL, 0, NULL);
}

int leases_restate(gpurdma_client *client)
{
    struct restating restating = {.client = client};
    twalk_r(client->leases, restate_one, &restating);
    return restating.status;
}

static int open_lease(gpurdma_client *client, void *argument, bool online)
{
    (void)online;
    uint64_t *lease = argument;
    Ctl__OpenLease body = CTL__OPEN_LEASE__INIT;
    body.lease = *lease;
    Ctl__Call call = CALL_OF(OPEN_LEASE, open_lease, &body);
    int status = call_daemon(client, &call, NULL, 0, NULL);
    if (status != 0)
        return status;
    pthread_mutex_lock(&client->mutex);
    bool added = tsearch(lease, &client->leases, compare_leases);
    pthread_mutex_unlock(&client->mutex);
    return added ? 0 : fail_memory();
}

int gpurdma_lease_open(gpurdma_client *client, uint64_t *lease)
{
    int status = client_check(client);
    if (status < 0)
        return status;
    if (!lease)
        return fail_null("lease");
    uint64_t *key = malloc(sizeof(*key)), id = 0;
    if (!key)
        return fail_memory();
    while (id == 0)
        random_fill(&id, sizeof(id));
    *key = id;
    status = link_run(client, 0, open_lease, key);
    if (status < 0) {
        free(key);
        return status;
    }
    *lease = id;
    return 0;
}

struct closing {
    struct submission submission;
    gpurdma_request *request;
};

/* It must not wait for a slot: that could take a new daemon, which waits for the operations. */
static int close_lease(gpurdma_client *client, void *argument, bool online)
{
    (void)online;
    struct closing *closing = argument;
    uint64_t lease = closing->submission.entry.lease;
    pthread_mutex_lock(&client->mutex);
    uint64_t **found = tfind(&lease, &client->leases, compare_leases);
    int status = found ? submit_lease_close(client, &closing->submission, closing->request)
                       : fail(-ESTALE,
                              "lease %#" PRIx64 " is closed already, or is not this client's; close "
                              "each lease once",
                              lease);
    if (status == 0) {
        uint64_t *key = *found;
        tdelete(key, &client->leases, compare_leases);
        free(key);
    }
    pthread_mutex_unlock(&client->mutex);
    return status;
}

int gpurdma_lease_close(gpurdma_client *client, uint64_t lease, const struct gpurdma_copy_opts *opts,
                        gpurdma_request *request)
{
    struct closing closing = {.request = request};
    int status = client_check(client);
    if (status == 0)
        status = submission_init(&closing.submission, client, RING_CLOSE_LEASE, opts);
    if (status < 0)
        return status;
    struct ring_request *entry = &closing.submission.entry;
    entry->flags |= RING_OPTIONS;
    entry->lease = lease;
    entry->deadline = 0; /* closing cannot be given up */

    bool no_wait = closing.submission.no_wait;
    do {
        status = submit_await_room(client, no_wait);
        if (status == 0)
            status = link_run(client, LINK_OFFLINE_TOO | (no_wait ? LINK_NO_WAIT : 0), close_lease, &closing);
    } while (status == SUBMIT_NO_ROOM);
    return status;
}
