#include "client-lib/restate.h"

#include <stdlib.h>

#include "client-lib/announce.h"
#include "client-lib/attach.h"
#include "client-lib/client.h"
#include "client-lib/device/device.h"
#include "client-lib/grant.h"
#include "client-lib/lease.h"
#include "client-lib/names.h"
#include "client-lib/outage.h"
#include "client-lib/pairs/restate.h"
#include "client-lib/queue.h"

/* Registers as many regions at once as will go. After a refusal it halves the batch, down to the region that
 * is the cause, which alone is lost until the next restart. */
static int register_again(gpurdma_client *client, gpurdma_region **regions, size_t count)
{
    size_t batch = count;
    for (size_t done = 0; done < count;) {
        size_t tried = MIN(batch, count - done);
        enum cause cause = CAUSE_NONE;
        int status = announce_some(client, regions + done, &tried, &cause);
        if (status == CALL_INTERRUPTED)
            return status;
        if (status < 0 && tried > 1) {
            batch = tried / 2;
            continue;
        }
        for (size_t i = 0; i < tried; i++)
            __atomic_store_n(&regions[done + i]->lost, status < 0 ? cause : CAUSE_NONE, __ATOMIC_RELAXED);
        done += tried;
        if (status == 0)
            batch = 2 * tried;
    }
    return 0;
}

static int restate_regions(gpurdma_client *client)
{
    size_t count = 0;
    pthread_mutex_lock(&client->mutex);
    gpurdma_region **regions = calloc(client->handles.highest + 1, sizeof(gpurdma_region *));
    for (uint32_t handle = 1; regions && handle <= client->handles.highest; handle++) {
        gpurdma_region *region = handles_find(&client->handles, handle);
        if (region && !region->attachment)
            regions[count++] = region;
    }
    pthread_mutex_unlock(&client->mutex);
    if (!regions)
        return fail_memory();
    int status = register_again(client, regions, count);
    free(regions);
    return status;
}

/* The replies are awaited because requests, which take the rings, could overtake these calls. */
static int restate_rights(gpurdma_client *client)
{
    const struct connection *connection = &client->link.connection;
    pthread_mutex_lock(&client->mutex);
    int status = leases_restate(client); /* first, so that no token works while its lease does not */
    if (status == 0)
        status = grants_restate(client);
    if (status == 0)
        status = names_restate(client);
    if (status == 0)
        status = queues_restate(client);
    if (status == 0)
        status = ports_restate(client);
    pthread_mutex_unlock(&client->mutex);
    while (status == 0 && connection->unanswered > 0 && !connection->ended)
        connection_pump(client, -1);
    return status;
}

/* One step under the mutex, since an attach that does not wait can come at any time. */
static int resume(gpurdma_client *client)
{
    struct link *link = &client->link;
    Ctl__Restated body = CTL__RESTATED__INIT;
    Ctl__Call call = CALL_OF(RESTATED, restated, &body);
    pthread_mutex_lock(&client->mutex);
    int status = attachments_restate(client);
    if (status == 0)
        status = devices_resume(client);
    if (status == 0)
        status = call_start(client, &call, NULL, 0, NULL);
    if (status == 0) {
        outage_end(&client->requests, &client->handles);
        link->connection.pumped_by_caller = false;
        link->state = LINK_UP;
        link->busy = false;
        pthread_cond_broadcast(&client->changed);
    }
    pthread_mutex_unlock(&client->mutex);
    return status;
}

int restate(gpurdma_client *client)
{
    int status = restate_regions(client);
    if (status == 0)
        status = devices_restate(client);
    if (status == 0)
        status = restate_rights(client);
    return status == 0 ? resume(client) : status;
}
