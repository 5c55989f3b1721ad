#include "client-lib/region.h"

#include <stdlib.h>
#include <unistd.h>

#include "client-lib/attach.h"
#include "client-lib/client.h"
#include "client-lib/device/device.h"
#include "client-lib/grant.h"
#include "client-lib/groups/windows.h"
#include "client-lib/mapping.h"
#include "client-lib/messages/forget.h"
#include "client-lib/outage.h"
#include "client-lib/prepared.h"
#include "client-lib/sized.h"
#include "client-lib/streams/streams.h"
#include "gpu-agent/gpu.h"
#include "proto/text.h"

int fail_lost(const gpurdma_region *region)
{
    enum cause cause = region_lost(region);
    if (region->file)
        return fail(cause ? cause_status(cause) : -EIO,
                    "the restarted daemon refused the file, so release it and register it again: %s",
                    cause_text(cause));
    return fail(cause ? cause_status(cause) : -EIO,
                "the restarted daemon refused the region at %p, so release it and register it again: %s",
                region->address, cause_text(cause));
}

gpurdma_region *region_new(gpurdma_client *client)
{
    gpurdma_region *region = calloc(1, sizeof(*region));
    if (!region)
        return NULL;
    region->client = client;
    region->fd = -1;
    list_init(&region->grants);
    list_init(&region->uses);
    return region;
}

static void region_destroy(gpurdma_region *region, bool forked)
{
    if (region->mapping)
        mapping_put(region->client, region->mapping, forked);
    if (region->gpu_memory && !forked) /* CUDA does not survive a fork */
        gpu_memory_free(region->gpu_memory);
    if (region->fd >= 0)
        close(region->fd);
    free(region);
}

void region_free(gpurdma_region *region)
{
    if (region)
        region_destroy(region, false);
}

/* With the mutex. */
static void region_forget(gpurdma_region *region)
{
    grants_drop_region(region);
    prepared_drop_region(region);
    devices_drop_region(region);
    if (region->attachment)
        attachment_drop_region(region);
    handles_remove(&region->client->handles, &region, 1);
}

void regions_free(gpurdma_client *client, bool forked)
{
    for (uint32_t handle = 1; handle <= client->handles.highest; handle++) {
        gpurdma_region *region = handles_find(&client->handles, handle);
        if (region) {
            region_forget(region);
            region_destroy(region, forked);
        }
    }
    free(client->handles.regions);
    free(client->handles.released);
}

static int release(gpurdma_client *client, void *argument, bool online)
{
    gpurdma_region *region = argument;
    if (!online) {
        outage_release(&client->requests, region->handle);
    } else if (!region_lost(region)) {
        Ctl__Release body = CTL__RELEASE__INIT;
        body.handle = region->handle;
        Ctl__Call call = CALL_OF(RELEASE, release, &body);
        struct message reply;
        int status = call_exchange(client, &call, NULL, 0, &reply);
        if (status != 0)
            return status;
        /* A refusal means that the daemon never took the handle, as after an attach that did not wait. */
        message_free(&reply);
    }
    pthread_mutex_lock(&client->mutex);
    staged_await_region(client, region);
    region_forget(region);
    pthread_mutex_unlock(&client->mutex);
    return 0;
}

int gpurdma_release(gpurdma_region *region)
{
    int status = region_check(region, "region");
    if (status < 0)
        return status;
    streams_forget(region->client, region, CAUSE_RELEASED);
    messages_forget_region(region);
    groups_forget_region(region);
    status = link_run(region->client, LINK_OFFLINE_TOO, release, region);
    if (status == 0)
        region_free(region);
    return status;
}

struct query {
    gpurdma_region *region;
    struct gpurdma_region_info info;
};

static void describe(const gpurdma_region *region, const Ctl__RegionInfo *told,
                     struct gpurdma_region_info *info)
{
    info->bytes = told->size;
    info->address = region->address;
    info->device = region->gpu_memory ? gpu_memory_device(region->gpu_memory) : told->gpu ? 0 : GPURDMA_HOST;
    info->ways = told->ways;
    info->access = region->attachment ? told->access : region->access;
    info->remote = told->remote;
    text_clean(info->why, sizeof(info->why), told->why);
    if (region->gpu_memory)
        gpu_memory_add_caveats(region->gpu_memory, info->why, sizeof(info->why));
}

static int ask(gpurdma_client *client, void *argument, bool online)
{
    (void)online;
    struct query *query = argument;
    if (region_lost(query->region))
        return fail_lost(query->region);
    Ctl__Query body = CTL__QUERY__INIT;
    body.handle = query->region->handle;
    Ctl__Call call = CALL_OF(QUERY, query, &body);
    struct message reply;
    int status = call_daemon(client, &call, NULL, 0, &reply);
    if (status != 0)
        return status;
    if (reply_body(&reply)->n_regions == 1)
        describe(query->region, reply_body(&reply)->regions[0], &query->info);
    else
        status = fail_bad_reply();
    message_free(&reply);
    return status;
}

int gpurdma_query(gpurdma_region *region, struct gpurdma_region_info *info)
{
    int status = region_check(region, "region");
    if (status < 0)
        return status;
    if (!info)
        return fail_null("info");
    struct query query = {.region = region};
    status = sized_check(info, "gpurdma_region_info");
    if (status == 0)
        status = link_run(region->client, 0, ask, &query);
    if (status == 0)
        sized_write(info, info->size, &query.info, sizeof(query.info));
    return status;
}
