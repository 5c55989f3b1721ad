/* The caller's side of deferred.h. */
#include <stdlib.h>

#include "client-lib/options.h"
#include "client-lib/sized.h"
#include "client-lib/streams/deferred.h"

#define TRANSFERS_MAX 65536U
#define BOUNCE_ALIGNMENT 64U

static int read_options(struct deferred *deferred, const gpurdma_client *client, size_t index,
                        const struct gpurdma_copy_opts *theirs)
{
    struct gpurdma_copy_opts *opts = &deferred->parts[index].opts, unused;
    int status = sized_read(opts, sizeof(*opts), theirs, "gpurdma_copy_opts");
    if (status < 0)
        return status;
    bool on_stream = opts->flags & GPURDMA_ON_STREAM;
    if (index > 0 && (on_stream != deferred->on_stream || opts->stream != deferred->hold.stream.handle))
        return fail(-EINVAL, "destination %zu is not on the stream of the first; give all the same one",
                    index);
    deferred->on_stream = on_stream;
    deferred->hold.stream.handle = opts->stream;
    deferred->parts[index].deferred = deferred;
    opts->size = sizeof(*opts);
    opts->flags &= ~(unsigned)GPURDMA_ON_STREAM;
    opts->stream = NULL;
    return options_read(client, &(const struct gpurdma_copy_opts *){opts}, &unused);
}

int deferred_new(gpurdma_client *client, const struct deferred_kind *kind, size_t payload_bytes,
                 const struct gpurdma_copy_opts *const *opts, size_t count, struct deferred **deferred)
{
    struct deferred *made = calloc(1, sizeof(*made) + count * sizeof(struct part) + payload_bytes);
    struct failure failure;
    if (!made)
        return fail_memory();
    made->kind = kind;
    made->part_count = count;
    made->payload = made->parts + count;
    int status = 0;
    for (size_t i = 0; i < count && status == 0; i++)
        status = read_options(made, client, i, opts[i]);
    if (status == 0 && made->on_stream &&
        gpu_stream_identify(made->hold.stream.handle, &made->hold.stream, &failure) < 0)
        status = fail_with(&failure);
    if (status == 0)
        status = streams_get(client, &made->streams);
    if (status < 0)
        free(made);
    else
        *deferred = made;
    return status;
}

int deferred_refuse_capture(const struct deferred *deferred)
{
    if (!deferred_is_captured(deferred))
        return 0;
    return fail(-EOPNOTSUPP,
                "the stream is being captured, and only a prepared copy can go into a graph; use "
                "gpurdma_prepare and gpurdma_replay, or make this call outside the capture");
}

/* A sum that is too large stays so, rather than wrap. */
uint64_t deferred_reserve(struct deferred *deferred, uint64_t size)
{
    uint64_t offset = roundup(deferred->bounce_bytes, BOUNCE_ALIGNMENT);
    deferred->bounce_bytes = MIN(offset + MIN(size, INT64_MAX / 2), INT64_MAX / 2);
    return offset;
}

int deferred_add_transfer(struct deferred *deferred, struct gpu_transfer transfer)
{
    struct gpu_hold *hold = &deferred->hold;
    if (hold->transfer_count == TRANSFERS_MAX)
        return fail(
            -E2BIG,
            "on a stream, each piece of GPU memory that is bounced takes a CUDA copy, and there are more "
            "than %u; pack them first, or copy between regions that are not staged",
            TRANSFERS_MAX);
    if (hold->transfer_count == deferred->transfer_capacity) {
        size_t capacity = MAX(2 * deferred->transfer_capacity, 2);
        struct gpu_transfer *transfers = reallocarray(hold->transfers, capacity, sizeof(*transfers));
        if (!transfers)
            return fail_memory();
        hold->transfers = transfers;
        deferred->transfer_capacity = capacity;
    }
    hold->transfers[hold->transfer_count++] = transfer;
    return 0;
}

static int take_pinned(struct deferred *deferred)
{
    struct pinned *pinned = &deferred->streams->pinned;
    struct gpu_hold *hold = &deferred->hold;
    int status = pinned_take_gate(pinned, &hold->stream, &hold->gate);
    if (status == 0 && hold->transfer_count)
        status = pinned_take_bounce(pinned, &hold->stream, deferred->bounce_bytes, &deferred->bounce);
    if (deferred->bounce)
        hold->bounce = deferred->bounce->view;
    return status;
}

/* The newest request of the stream, if all of that is on it already. */
static struct deferred *find_predecessor(const struct deferred *deferred)
{
    struct list *all = &deferred->streams->deferred;
    if (!deferred->on_stream || deferred_is_captured(deferred))
        return NULL;
    for (struct list *link = all->prev; link != all; link = link->prev) {
        struct deferred *other = container_of(link, struct deferred, link);
        if (other->on_stream && !deferred_is_captured(other) &&
            other->hold.stream.id == deferred->hold.stream.id)
            return other->queuing || other->successor ? NULL : other;
    }
    return NULL;
}

static void enlist(struct deferred *deferred)
{
    struct streams *streams = deferred->streams;
    struct deferred *predecessor = find_predecessor(deferred);
    deferred->queuing = true;
    list_append(&streams->deferred, &deferred->link);
    if (predecessor)
        predecessor->successor = deferred;
    else
        list_append(&streams->polled, &deferred->polled);
    if (deferred->on_stream && !deferred_is_captured(deferred))
        streams_check_soon(streams);
}

/* With the lock, which it gives up meanwhile: a full stream makes room only once an earlier gate opens. */
static int queue_half(struct deferred *deferred, int (*half)(const struct gpu_hold *, struct failure *),
                      struct failure *failure)
{
    struct progress *progress = &deferred->streams->client->progress;
    progress_rouse(progress);
    if (!deferred->on_stream)
        return 0;
    progress_unlock(progress);
    int status = half(&deferred->hold, failure);
    progress_lock(progress);
    return status;
}

/* After CUDA has refused something, so that the stream still tells when it has passed. */
static void end_without_transfers(struct deferred *deferred)
{
    struct failure ignored;
    deferred->hold.transfer_count = 0;
    if (queue_half(deferred, gpu_hold_end, &ignored) < 0 && !deferred_is_captured(deferred))
        deferred->lost = true;
}

/* A part of the hold may be on the stream, so it is ended in the usual way, but with nothing to do. */
static void withdraw(struct deferred *deferred)
{
    for (size_t i = 0; i < deferred->part_count; i++) {
        local_discard(&deferred->streams->client->progress, deferred->parts[i].local);
        deferred->parts[i].local = NULL;
        deferred->parts[i].state = PART_DONE;
    }
    deferred->state = DEFERRED_LEAVING;
    __atomic_store_n(&deferred->hold.gate->open_for_good, 1, __ATOMIC_RELEASE);
    end_without_transfers(deferred);
}

/* A stream's request may start between the halves, whereas a graph gets both or fails. */
static int put_on_stream(struct deferred *deferred, gpurdma_request *requests)
{
    struct failure failure;
    if (queue_half(deferred, gpu_hold_begin, &failure) < 0 ||
        (deferred_is_captured(deferred) && queue_half(deferred, gpu_hold_end, &failure) < 0)) {
        withdraw(deferred);
        return fail_with(&failure);
    }
    for (size_t i = 0; requests && i < deferred->part_count; i++)
        requests[i] = deferred->parts[i].local->id;
    deferred->accepted = true;
    deferred_settle(deferred);
    if (deferred_is_captured(deferred))
        return 0;
    if (queue_half(deferred, gpu_hold_end, &failure) < 0) {
        deferred_fail(deferred, &failure);
        end_without_transfers(deferred);
    }
    if (deferred->bounce) {
        deferred->bounce->shared_by = deferred->hold.stream.id;
        deferred->bounce->is_shared = true;
    }
    return 0;
}

int deferred_submit(struct deferred *deferred, int status, gpurdma_request *requests)
{
    struct progress *progress = &deferred->streams->client->progress;
    if (status == 0 && deferred->on_stream)
        status = take_pinned(deferred);
    progress_lock(progress);
    if (status == 0)
        status = deferred_begin_locals(deferred, requests);
    if (status == 0) {
        enlist(deferred);
        status = put_on_stream(deferred, requests);
        deferred->queuing = false;
        progress_rouse(progress);
    } else {
        deferred_free(deferred);
    }
    progress_unlock(progress);
    return status;
}
