/* Waiting for one request, and cancelling one. */
#include <inttypes.h>
#include <string.h>

#include "client-lib/attach.h"
#include "client-lib/client.h"
#include "client-lib/completion.h"
#include "client-lib/progress/await.h"
#include "client-lib/progress/retire.h"
#include "client-lib/sized.h"

static int fail_unknown(gpurdma_request request)
{
    return fail(-EINVAL,
                "request %" PRIu64
                " is retired already, or is not this client's; a wait or a poll of its queue "
                "retires each request once",
                request);
}

static bool is_unretired(const struct slot *slot, gpurdma_request request)
{
    return slot->id == request && slot->state != SLOT_FREE;
}

/* With the mutex. The address of the other node that a request used, or "". */
static const char *peer_of(gpurdma_client *client, const struct ring_request *entry, uint64_t finished)
{
    const uint32_t handles[] = {entry->dst, entry->src, entry->flags & RING_OPTIONS ? entry->word_handle : 0};
    for (size_t i = 0; i < ARRAY_SIZE(handles); i++) {
        const gpurdma_region *region = handles_find(&client->handles, handles[i]);
        /* A younger region has only inherited the handle. */
        if (region && region->attachment && region->attachment->since <= finished &&
            memcmp(&region->attachment->token.node, &client->link.node, sizeof(struct node_id)) != 0)
            return region->attachment->token.address;
    }
    return "";
}

static void explain(gpurdma_client *client, const struct ring_request *entry,
                    const struct ring_result *result)
{
    pthread_mutex_lock(&client->mutex);
    const char *peer = result->cause == CAUSE_DAEMON_LOST ? "" : peer_of(client, entry, result->finished);
    error_format("%s%s%s%s%s", cause_text(result->cause), *peer ? " (peer " : "", peer, *peer ? ")" : "",
                 result->flags & RING_OUTCOME_UNKNOWN ? "; the request may have taken effect" : "");
    pthread_mutex_unlock(&client->mutex);
}

/* Releases the lock. */
static __attribute__((cold, noinline)) int retire_failed(gpurdma_client *client, uint32_t index)
{
    struct requests *requests = &client->requests;
    struct ring_request entry = ring_read(requests->rings, index);
    struct ring_result result = requests->rings->results[index];
    requests_retire(requests, index);
    yield_unlock(&requests->lock);
    explain(client, &entry, &result);
    return result.status;
}

static int fail_running(void)
{
    error_point("the request is still running; wait for it again");
    return -EINPROGRESS;
}

struct awaited {
    gpurdma_client *client;
    gpurdma_request request;
};

static bool runs_in_ring(const struct requests *requests, gpurdma_request request)
{
    const struct slot *slot = &requests->slots[ring_slot(request)];
    return slot->id == request && slot->state == SLOT_RUNNING;
}

static bool has_left_ring(void *argument)
{
    const struct awaited *awaited = argument;
    struct requests *requests = &awaited->client->requests;
    yield_lock(&requests->lock);
    requests_reap(requests);
    bool runs = runs_in_ring(requests, awaited->request);
    yield_unlock(&requests->lock);
    return !runs;
}

/* With the lock, which it releases unless the request has finished. */
static __attribute__((noinline)) int await_finish(gpurdma_client *client, gpurdma_request request,
                                                  int timeout_ms)
{
    struct requests *requests = &client->requests;
    if (progress_is_started(&client->progress)) {
        yield_unlock(&requests->lock);
        progress_await(&client->progress, timeout_ms, has_left_ring, &(struct awaited){client, request});
        yield_lock(&requests->lock);
    } else {
        struct patience patience = {.timeout_ms = timeout_ms};
        do
            requests_reap(requests);
        while (runs_in_ring(requests, request) && requests_pause(requests, &patience));
    }
    const struct slot *slot = &requests->slots[ring_slot(request)];
    bool known = is_unretired(slot, request);
    if (known && slot->state == SLOT_DONE)
        return 0;
    yield_unlock(&requests->lock);
    return known ? fail_running() : fail_unknown(request);
}

struct awaited_local {
    const struct local *local;
    gpurdma_request request;
};

static inline bool has_ended(void *argument)
{
    const struct awaited_local *awaited = argument;
    return awaited->local->state != SLOT_RUNNING || awaited->local->id != awaited->request;
}

static int retire_local(struct locals *locals, struct local *local, struct gpurdma_completion *completion)
{
    int status = 0;
    if (completion)
        local_describe(locals, local, completion, completion->size);
    if (unlikely(local->cause))
        status =
            fail(cause_status(local->cause), "%s%s", local->text ? local->text : cause_text(local->cause),
                 local->flags & GPURDMA_OUTCOME_UNKNOWN ? "; the request may have taken effect" : "");
    local_retire(locals, local);
    return status;
}

static __attribute__((noinline)) int wait_for_local(struct progress *progress, gpurdma_request request,
                                                    int timeout_ms, struct gpurdma_completion *completion)
{
    int status;
    progress_lock(progress);
    struct local *local = locals_find_unretired(&progress->locals, request);
    if (local &&
        !progress_await_locked(progress, timeout_ms, has_ended, &(struct awaited_local){local, request}))
        status = fail_running();
    else if (!local || local->id != request || local->state != SLOT_DONE)
        status = fail_unknown(request);
    else
        status = retire_local(&progress->locals, local, completion);
    progress_unlock(progress);
    return status;
}

static inline __attribute__((always_inline)) int wait_for(gpurdma_client *client, gpurdma_request request,
                                                          int timeout_ms,
                                                          struct gpurdma_completion *completion)
{
    if (request_is_local(request))
        return wait_for_local(&client->progress, request, timeout_ms, completion);
    struct requests *requests = &client->requests;
    uint32_t index = ring_slot(request);
    const struct slot *slot = &requests->slots[index];
    yield_lock(&requests->lock);
    if (unlikely(slot->id != request || slot->state != SLOT_DONE)) {
        int status = await_finish(client, request, timeout_ms);
        if (status < 0)
            return status;
    }
    if (completion)
        completion_write(requests, index, completion, completion->size);
    int status = 0;
    if (likely(requests->rings->results[index].status == 0)) {
        requests_retire(requests, index);
        yield_unlock(&requests->lock);
    } else {
        status = retire_failed(client, index);
    }
    arena_trim(&requests->arena);
    return status;
}

int gpurdma_wait(gpurdma_client *client, gpurdma_request request, int timeout_ms)
{
    int status = client_check(client);
    return status < 0 ? status : wait_for(client, request, timeout_ms, NULL);
}

int gpurdma_wait_completion(gpurdma_client *client, gpurdma_request request, int timeout_ms,
                            struct gpurdma_completion *completion)
{
    int status = client_check(client);
    if (status == 0)
        status = completion ? sized_check(completion, "gpurdma_completion") : fail_null("completion");
    return status < 0 ? status : wait_for(client, request, timeout_ms, completion);
}

static int cancel_local(struct progress *progress, gpurdma_request request)
{
    progress_lock(progress);
    struct local *local = locals_find_unretired(&progress->locals, request);
    if (local && local->state == SLOT_RUNNING) {
        local->cancel(local, CAUSE_CANCELLED);
        progress_rouse(progress);
    }
    progress_unlock(progress);
    return local ? 0 : fail_unknown(request);
}

int gpurdma_cancel(gpurdma_client *client, gpurdma_request request)
{
    int status = client_check(client);
    if (status < 0)
        return status;
    if (request_is_local(request))
        return cancel_local(&client->progress, request);
    struct requests *requests = &client->requests;
    uint32_t index = ring_slot(request);
    struct slot *slot = &requests->slots[index];
    yield_lock(&requests->lock);
    requests_reap(requests);
    if (!is_unretired(slot, request)) {
        yield_unlock(&requests->lock);
        return fail_unknown(request);
    }
    /* The ring has room for one cancellation a request. */
    if (slot->state == SLOT_DONE || (slot->flags & SLOT_CANCELLED) ||
        ring_plain_part(requests->rings, index)->op == RING_CLOSE_LEASE) {
        yield_unlock(&requests->lock);
    } else if (requests->mode == REQUESTS_LIVE) {
        slot->flags |= SLOT_CANCELLED;
        requests_post(requests, request | RING_CANCEL);
        yield_unlock(&requests->lock);
        requests_rouse_daemon(requests);
    } else {
        requests_end(requests, index, CAUSE_CANCELLED, 0);
        requests_wake(requests);
    }
    return 0;
}
