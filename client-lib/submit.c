#include "client-lib/submit.h"

#include <string.h>

#include "client-lib/messages/carried.h"

/* With the lock. Waits only while so many slots will free themselves that the caller is within its limit. */
static int await_room(struct requests *requests, size_t slots, bool no_wait)
{
    struct patience patience = {.timeout_ms = no_wait ? 0 : -1};
    while (requests->free_count < slots) {
        requests_reap(requests);
        if (requests->free_count >= slots)
            break;
        if (requests->self_freeing < RING_SLOTS / 2) {
            error_point("8192 requests are outstanding; retire some with gpurdma_wait or gpurdma_queue_poll");
            return -EAGAIN;
        }
        if (!requests_pause(requests, &patience)) {
            error_point("8192 requests are outstanding; try again, or leave out GPURDMA_NO_WAIT");
            return -EAGAIN;
        }
    }
    return 0;
}

_Static_assert(RING_SLOTS == 8192, "the messages above name the limit");

static uint64_t place(struct requests *requests, const struct submission *submission, bool reported)
{
    const struct ring_request *entry = &submission->entry;
    uint8_t flags = (reported ? 0 : SLOT_UNREPORTED) | (submission->block ? SLOT_BLOCK : 0) |
                    (submission->previous ? SLOT_PREVIOUS : 0) | (entry->op == RING_COPY ? 0 : SLOT_NO_BYTES);
    uint64_t id = submit_take_slot(requests, entry->queue, flags, submission->context);
    struct slot *slot = &requests->slots[ring_slot(id)];
    if (submission->block)
        slot->block = submission->block;
    else
        slot->previous = submission->previous;

    ring_write(requests->rings, ring_slot(id), entry);
    struct ring_request *shared = ring_plain_part(requests->rings, ring_slot(id));
    shared->id = id;
    if (!reported) {
        shared->flags |= RING_QUIET;
        requests->self_freeing += entry->op != RING_WATCH;
    }
    return id;
}

/* Returns 0 with the lock held and the slots free, or an error without the lock. */
static int admit(gpurdma_client *client, size_t slots, bool no_wait)
{
    struct requests *requests = &client->requests;
    for (;;) {
        yield_lock(&requests->lock);
        int status = await_room(requests, slots, no_wait);
        if (status == 0 && requests->mode != REQUESTS_REFUSED)
            return 0;
        yield_unlock(&requests->lock);
        if (status == 0)
            status = link_revive(client, no_wait);
        if (status < 0)
            return status;
    }
}

static void join_fan_out(struct requests *requests, uint64_t id)
{
    struct ring_request entry = ring_read(requests->rings, ring_slot(id));
    entry.flags |= RING_OPTIONS;
    entry.fan_out = requests->fan_out;
    ring_write(requests->rings, ring_slot(id), &entry);
}

int submit_together(gpurdma_client *client, const struct submission *submissions, size_t count,
                    gpurdma_request *ids)
{
    struct requests *requests = &client->requests;
    bool no_wait = false;
    for (size_t i = 0; i < count; i++) {
        if (unlikely(submissions[i].carried.message))
            return carried_submit(client, submissions, count, ids);
        no_wait |= submissions[i].no_wait;
    }
    int status = admit(client, count, no_wait);
    if (status < 0)
        return status;
    bool live = requests->mode == REQUESTS_LIVE;
    if (count > 1)
        requests->fan_out = requests->fan_out % UINT32_MAX + 1;
    for (size_t i = 0; i < count; i++) {
        uint64_t id = place(requests, &submissions[i], ids);
        if (count > 1)
            join_fan_out(requests, id);
        if (live)
            requests_append(requests, id);
        if (ids)
            ids[i] = id;
    }
    if (live)
        requests_publish(requests);
    yield_unlock(&requests->lock);
    if (live)
        requests_rouse_daemon(requests);
    return 0;
}

int submit(gpurdma_client *client, const struct submission *submission, gpurdma_request *request)
{
    return submit_together(client, submission, 1, request);
}

int submit_await_room(gpurdma_client *client, bool no_wait)
{
    yield_lock(&client->requests.lock);
    int status = await_room(&client->requests, 1, no_wait);
    yield_unlock(&client->requests.lock);
    return status;
}

int submit_lease_close(gpurdma_client *client, const struct submission *submission, gpurdma_request *request)
{
    struct requests *requests = &client->requests;
    yield_lock(&requests->lock);
    if (requests->free_count == 0) {
        yield_unlock(&requests->lock);
        return SUBMIT_NO_ROOM;
    }
    uint64_t id = place(requests, submission, request);
    if (requests->mode == REQUESTS_LIVE) {
        requests_post(requests, id);
        yield_unlock(&requests->lock);
        requests_rouse_daemon(requests);
    } else {
        requests_end(requests, ring_slot(id), CAUSE_NONE, 0);
        requests_wake(requests);
    }
    if (request)
        *request = id;
    return 0;
}
