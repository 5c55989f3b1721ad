/* Answering calls, at once or when their time has come. */
#include "daemon/control/call.h"
#include "daemon/control/socket.h"

void reply_send(struct client *client, uint64_t serial, Ctl__Reply *reply)
{
    reply->serial = serial;
    socket_send(client, reply, NULL, 0);
}

static void reply_text(struct client *client, uint64_t serial, enum cause cause, const char *text)
{
    Ctl__Reply reply = CTL__REPLY__INIT;
    reply.cause = cause;
    reply.status = cause_status(cause);
    reply.error = (char *)text;
    reply_send(client, serial, &reply);
}

void reply_cause(struct client *client, uint64_t serial, enum cause cause)
{
    reply_text(client, serial, cause, cause_text(cause));
}

void reply_failure(struct client *client, uint64_t serial, const struct failure *failure)
{
    reply_text(client, serial, failure->cause, failure->cause ? failure->text : "");
}

void reply_limit(const struct call *call, unsigned limit, const char *things, const char *remedy)
{
    struct failure failure;
    failure_set(&failure, CAUSE_QUOTA, "a client can have %u %s; %s", limit, things, remedy);
    reply_failure(call->client, call->serial, &failure);
}

static void describe_handle(const struct handle *handle, Ctl__RegionInfo *info)
{
    const struct region *region = handle_region(handle);
    ctl__region_info__init(info);
    info->size = region->size;
    info->gpu = region->gpu;
    info->ways = region->ways;
    info->remote = region->remote;
    info->access = !handle->own         ? handle->grant->access
                   : region->read_only  ? ACCESS_READ
                   : region->write_only ? ACCESS_WRITE
                                        : ACCESS_READ | ACCESS_WRITE;
    if (region->why)
        info->why = region->why;
}

void reply_regions(struct client *client, uint64_t serial, const uint32_t *numbers, size_t count)
{
    Ctl__Reply reply = CTL__REPLY__INIT;
    Ctl__RegionInfo *infos = calloc(count, sizeof(*infos));
    reply.regions = calloc(count, sizeof(void *));
    if (infos && reply.regions) {
        for (; reply.n_regions < count; reply.n_regions++) {
            reply.regions[reply.n_regions] = &infos[reply.n_regions];
            describe_handle(handle_find(&client->handles, numbers[reply.n_regions]), &infos[reply.n_regions]);
        }
        reply_send(client, serial, &reply);
    } else {
        client_expel(client, "the daemon has no memory for a reply");
    }
    free(reply.regions);
    free(infos);
}

static void end_pending(struct pending *pending)
{
    waiter_cancel(&pending->waiter);
    list_remove(&pending->in_client);
    pending->client->pending_count--;
    pending->free(pending);
}

static void try_answer(struct waiter *waiter)
{
    struct pending *pending = container_of(waiter, struct pending, waiter);
    /* A stopping daemon's view of grants is no longer true. The library asks its successor. */
    if (!pending->client->node->stopping && pending->answer(pending))
        end_pending(pending);
    else
        engine_wait(pending->client->node, waiter);
}

void pending_start(struct pending *pending, const struct call *call, bool (*answer)(struct pending *),
                   void (*free_pending)(struct pending *))
{
    *pending = (struct pending){
        .client = call->client, .serial = call->serial, .answer = answer, .free = free_pending};
    waiter_init(&pending->waiter, try_answer);
    list_append(&call->client->pending, &pending->in_client);
    call->client->pending_count++;
    try_answer(&pending->waiter);
}

void pending_drop_all(struct client *client)
{
    list_for_each (struct pending, pending, &client->pending, in_client)
        end_pending(pending);
}
