/* A transfer carries out one request, or a batch of small ones that lay next to each other in the ring.
 *
 * It waits until its regions are resolved and its lane is up, is planned, and queues in its flow, which has
 * it cut chunks. When they are done it applies its word, if any, and is reported. A chunk that loses its
 * connection takes another rail. If there is none, the transfer lets the others end and begins again, with a
 * new plan, from the first byte that is missing. */
#pragma once

#include "daemon/base/buffer.h"
#include "daemon/engine/batch.h"
#include "daemon/engine/side.h"
#include "daemon/planner/plan.h"

/* Whoever runs a transfer that is no request of a ring's. */
struct errand {
    /* Takes the result, perhaps from within transfer_run, and must end no transfer. A relayed chunk's value
     * has a bit for each rider that it did not reach, and its outcome is unknown if it may yet. */
    void (*done)(struct errand *errand, const struct ring_result *result);
    struct transfer *transfer; /* until then */
};

struct transfer {
    struct client *client;
    struct errand *parent; /* or NULL */
    struct list in_node, in_flow, chunks;
    struct list in_client, by_grant, by_lease; /* see index.h */
    struct ring_request request;               /* for a batch, the first one's, with the size of them all */
    struct batch *batch;
    struct side src, dst, word;

    struct spread *spread; /* while that moves its bytes */
    uint8_t member_index;
    struct buffer riders; /* of a chunk that is relayed: the destinations, encoded */
    uint64_t epoch;       /* of a peer's errand: its destination's, as the requester knew it; else 0 */

    struct plan plan;
    struct flow *flow;
    struct lane *lane, *word_lane; /* its chunks may take others of the same link and channel */
    uint8_t rail_count;            /* that they were striped over when it was planned */

    uint64_t next;    /* where the next chunk begins */
    uint64_t missing; /* the first byte of a chunk that did not arrive, or UINT64_MAX */
    uint64_t started;
    uint64_t answer; /* an atomic's or a relay's */

    enum cause cause;   /* why it is ending early; CAUSE_RETRY if the next daemon is to do it */
    bool checked;       /* the extents fit the regions */
    bool lease_pending; /* one-sided ops pass no gate, so the lease's owner is asked first */
    bool sync_pending, word_pending;
    bool streaming;       /* the whole request is far larger than the cache */
    bool interrupted;     /* no new chunk or step begins until it has been planned again */
    bool unknown;         /* something was sent that may or may not have landed */
    bool out_of_patience; /* chunks that only may land no longer hold up the report */
    bool fence_overdue;   /* nor do those that wait for the fence of a link's only rail */
    bool handed_on;       /* a lost chunk may have got beyond the peer's end of its connection */
    bool reported;

    struct waiter waiter;
    struct task aborting;
    struct timer timer; /* the deadline, and then the patience of a transfer that is ending */
};

/* A copy of a size above 0. Of the sides, the handle, the extent and the blob count. */
struct order {
    struct ring_request request;
    struct side src, dst;
    bool streaming;
    uint64_t epoch;
    struct spread *spread; /* to join, or NULL */
    struct buffer riders;  /* taken; if it has any, dst names only the node that relays to them */
};

void transfer_run(struct client *client, const struct order *order, struct errand *errand);
/* Takes the batch; it and the spread may be NULL. Every request ends in intake_complete, or at a stop not at
 * all. */
void transfer_submit(struct client *client, const struct ring_request *request, struct batch *batch,
                     struct spread *spread);
void transfer_cancel(struct transfer *transfer, uint64_t id);
void transfer_abort(struct transfer *transfer, enum cause cause);
/* Cancels it at the end of the turn, for callers that must free no transfer. */
void transfer_abort_soon(struct transfer *transfer);

/* The fields that are set select transfers; all, if none is. */
struct transfer_match {
    struct client *client;
    struct handle *handle;
    struct grant *grant;
    uint64_t lease; /* on a region of lease_owner, or of link */
    struct client *lease_owner;
    struct link *link;
};

void transfers_abort(struct node *node, const struct transfer_match *match, enum cause cause);
/* What they know of the link's peer is void, so they are planned again. */
void transfers_interrupt(struct link *link);

/* For the flow: starts the next chunk, and leaves the queue if that was the last. */
void transfer_issue(struct transfer *transfer);
/* For chunks: one has ended and left the list, or reached another step. */
void transfer_advance(struct transfer *transfer);

/* For the spread: the bytes have been moved. */
void transfer_resume(struct transfer *transfer);
/* For submit.c: it has its sides, or the cause why not. */
struct transfer *transfer_new(struct client *client, const struct ring_request *request);
void transfer_begin(struct transfer *transfer, enum cause refusal);

/* admit.c: resolves the sides and plans. CAUSE_RETRY means that a waiter should try again. */
enum cause transfer_admit(struct transfer *transfer);
/* Fetches the layouts, checks the bounds, and plans again if that has told more. It is put off until the
 * first chunk, so that requests which queue cost the daemon no memory for their layouts. */
enum cause transfer_check(struct transfer *transfer);

/* Whether the source is the requester's own memory, and neither a grant's nor a slot of the pool. */
static inline bool transfer_has_own_source(const struct transfer *transfer)
{
    return transfer->src.handle->own && transfer->src.handle->own->client;
}

/* report.c */
uint64_t transfer_bytes_in_place(const struct transfer *transfer);
/* The address of the other node, or NULL. */
const char *transfer_peer(const struct transfer *transfer);
void transfer_report(struct transfer *transfer);
