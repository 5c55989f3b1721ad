#include "client-lib/outage.h"

#include <stdlib.h>

#include "client-lib/encoded.h"

/* The first running request from this slot on, or RING_SLOTS. */
static uint32_t next_running(const struct requests *requests, uint32_t index)
{
    if (requests->free_count == RING_SLOTS)
        return RING_SLOTS;
    while (index < RING_SLOTS && requests->slots[index].state != SLOT_RUNNING)
        index++;
    return index;
}

static uint32_t word_handle(const struct ring_request *request)
{
    return request->flags & RING_OPTIONS ? request->word_handle : 0;
}

#define PARTS 3

/* The regions of a running request: its destination, its source and its word. */
static void list_parts(const struct requests *requests, uint32_t index, struct handle_list parts[PARTS])
{
    const struct ring_request copy = ring_read(requests->rings, index), *request = &copy;
    const struct block *block = requests->slots[index].block;
    parts[0] = (struct handle_list){
        request->dst, request->flags & RING_DST_SECTIONS ? block_at(block, request->dst_at) : NULL};
    parts[1] = (struct handle_list){
        request->src, request->flags & RING_SRC_SECTIONS ? block_at(block, request->src_at) : NULL};
    parts[2] = (struct handle_list){word_handle(request), NULL};
}

static void reset_rings(struct requests *requests)
{
    struct rings *rings = requests->rings;
    requests->submitted = requests->reaped = 0;
    __atomic_store_n(&rings->submitted, 0, __ATOMIC_SEQ_CST);
    __atomic_store_n(&rings->completed, 0, __ATOMIC_SEQ_CST);
    __atomic_store_n(&rings->messages_sent, 0, __ATOMIC_SEQ_CST);
    __atomic_store_n(&rings->daemon_asleep, 0, __ATOMIC_SEQ_CST);
}

/* Signal waits read it without the lock. */
static void set_mode(struct requests *requests, enum request_mode mode)
{
    __atomic_store_n(&requests->mode, mode, __ATOMIC_RELAXED);
}

void outage_begin(struct requests *requests, bool crashed)
{
    yield_lock(&requests->lock);
    requests_reap(requests);
    reset_rings(requests);
    if (requests->mode == REQUESTS_LIVE)
        set_mode(requests, crashed ? REQUESTS_REFUSED : REQUESTS_PARKED);
    for (uint32_t i = next_running(requests, 0); i < RING_SLOTS; i = next_running(requests, i + 1)) {
        if (ring_plain_part(requests->rings, i)->op == RING_CLOSE_LEASE)
            requests_end(requests, i, CAUSE_NONE, 0); /* the next daemon will not hear of the lease */
        else if (crashed)
            requests_end(requests, i, CAUSE_DAEMON_LOST, RING_OUTCOME_UNKNOWN);
        else if (requests->slots[i].flags & SLOT_CANCELLED)
            requests_end(requests, i, CAUSE_CANCELLED, 0);
    }
    requests_wake(requests);
}

void outage_expire(struct requests *requests)
{
    uint64_t now = clock_now();
    bool ended = false;
    yield_lock(&requests->lock);
    for (uint32_t i = next_running(requests, 0); i < RING_SLOTS; i = next_running(requests, i + 1)) {
        uint64_t deadline = ring_read(requests->rings, i).deadline;
        if (deadline && deadline <= now) {
            requests_end(requests, i, CAUSE_DEADLINE, 0);
            ended = true;
        }
    }
    if (ended)
        requests_wake(requests);
    else
        yield_unlock(&requests->lock);
}

void outage_release(struct requests *requests, uint32_t handle)
{
    yield_lock(&requests->lock);
    for (uint32_t i = next_running(requests, 0); i < RING_SLOTS; i = next_running(requests, i + 1)) {
        struct handle_list parts[PARTS];
        list_parts(requests, i, parts);
        if (handle_list_has(parts[0], handle) || handle_list_has(parts[1], handle) ||
            handle_list_has(parts[2], handle))
            requests_end(requests, i, CAUSE_RELEASED, 0);
    }
    requests_wake(requests);
}

void outage_give_up(struct requests *requests)
{
    yield_lock(&requests->lock);
    set_mode(requests, REQUESTS_REFUSED);
    for (uint32_t i = next_running(requests, 0); i < RING_SLOTS; i = next_running(requests, i + 1))
        requests_end(requests, i, CAUSE_DAEMON_LOST, 0);
    requests_wake(requests);
}

static enum cause lost_region(const struct requests *requests, uint32_t index, const struct handles *handles)
{
    struct handle_list parts[PARTS];
    list_parts(requests, index, parts);
    for (size_t part = 0; part < PARTS; part++)
        for (size_t i = 0; i < handle_list_count(parts[part]); i++) {
            const gpurdma_region *region = handles_find(handles, handle_list_at(parts[part], i));
            if (region && region_lost(region))
                return region_lost(region);
        }
    return CAUSE_NONE;
}

static uint32_t fan_out_of(const struct rings *rings, const uint64_t *id)
{
    return ring_read(rings, ring_slot(*id)).fan_out;
}

static int compare_fan_outs(const void *left, const void *right, void *rings)
{
    uint32_t a = fan_out_of(rings, left), b = fan_out_of(rings, right);
    return (a > b) - (a < b);
}

/* The ring is empty and at its beginning, as outage_begin left it. */
void outage_end(struct requests *requests, const struct handles *handles)
{
    yield_lock(&requests->lock);
    set_mode(requests, REQUESTS_LIVE);
    for (uint32_t i = next_running(requests, 0); i < RING_SLOTS; i = next_running(requests, i + 1)) {
        enum cause cause = lost_region(requests, i, handles);
        if (cause)
            requests_end(requests, i, cause, 0);
        else
            requests_append(requests, requests->slots[i].id);
    }
    /* Only neighbours in the ring share a source's bytes. */
    qsort_r(requests->rings->submissions, requests->submitted, sizeof(uint64_t), compare_fan_outs,
            requests->rings);
    requests_publish(requests);
    requests_wake(requests);
    requests_rouse_daemon(requests);
}
