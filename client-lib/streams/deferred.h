/* A call that is made later, when its stream has come to a gate. The stream waits there until the call's
 * inner requests have ended. The caller holds a local request in place of each.
 *
 * Nothing that the stream waits for may need the GPU's queues in this process, since those may be the very
 * ones that are held up. So GPU memory that only this process can copy goes through a bounce buffer, by
 * copies on the stream itself, before and after the gate. */
#pragma once

#include "client-lib/streams/state.h"
#include "client-lib/streams/streams.h"

struct deferred;

struct deferred_kind {
    /* Makes one inner request for each part, or none. A part whose options are NULL has been cancelled. */
    int (*start)(struct deferred *deferred, const struct gpurdma_copy_opts *const *opts,
                 gpurdma_request *requests);
    bool (*uses)(const struct deferred *deferred, const void *object);
    void (*free)(struct deferred *deferred); /* optional: what the payload holds */
};

/* One request: there are several only in a fan-out. */
struct part {
    struct sequel sequel;
    struct deferred *deferred;
    struct gpurdma_copy_opts opts; /* the caller's, without the stream */
    struct local *local;           /* NULL once it has ended */
    enum { PART_WAITING, PART_RUNNING, PART_DONE } state;
    gpurdma_request inner;
    uint64_t deadline;
    enum cause cancelled, cause;
    char *text; /* if it says more than the cause */
};

struct deferred {
    struct list link, polled;
    struct streams *streams;
    const struct deferred_kind *kind;
    void *payload; /* the kind's own, zeroed */
    enum {
        DEFERRED_WAITING,
        DEFERRED_RUNNING,
        DEFERRED_LEAVING, /* the gate is open, and the stream has yet to pass it */
        DEFERRED_GONE,
    } state;
    bool on_stream;
    bool accepted; /* the call will succeed; until then nothing starts or ends */
    bool queuing;  /* the caller's thread is putting it on the stream */
    bool stale;    /* of a graph: its replays fail */
    bool lost;     /* nothing will tell when the stream has passed, so its pinned memory is never reused */
    struct deferred *successor; /* on its stream, which need not be polled before this one is gone */

    void *ordered_by; /* see stream_call's abandon */
    void (*abandon)(void *object);

    struct gpu_hold hold;
    size_t transfer_capacity;
    uint64_t bounce_bytes;
    struct stream_bounce *bounce;

    size_t part_count;
    struct part parts[];
};

static inline bool deferred_is_captured(const struct deferred *deferred)
{
    return deferred->hold.stream.graph;
}

/* The caller's side, without the lock. All set the last error. `opts` has `count` entries. */
int deferred_new(gpurdma_client *client, const struct deferred_kind *kind, size_t payload_bytes,
                 const struct gpurdma_copy_opts *const *opts, size_t count, struct deferred **deferred);
int deferred_refuse_capture(const struct deferred *deferred);
/* Returns the offset of that much more room in the bounce buffer, which exists once the request is accepted.
 */
uint64_t deferred_reserve(struct deferred *deferred, uint64_t size);
int deferred_add_transfer(struct deferred *deferred, struct gpu_transfer transfer);
/* If status is 0, puts it on its stream. Either way it is not the caller's any more. */
int deferred_submit(struct deferred *deferred, int status, gpurdma_request *requests);

/* The driver's side, with the lock. */
bool deferred_poll(struct streams *streams);
int deferred_begin_locals(struct deferred *deferred, bool reported);
/* Opens the gate if all parts are done. */
void deferred_settle(struct deferred *deferred);
void deferred_cancel(struct deferred *deferred, enum cause cause);
void deferred_fail(struct deferred *deferred, const struct failure *failure);
/* Whether a request that has not ended uses the object. */
bool deferred_uses(const struct deferred *deferred, const void *object);
void deferred_free(struct deferred *deferred);

/* The cause that best stands for a failure of an inner request. */
enum cause cause_of_status(int status, const char *text);
