/* A lane's reliable connection. It is attached to its lane from the start, so that whatever breaks the lane
 * also ends a connection that is still being made. Only the control thread frees it, in a task of its own. */
#pragma once

#include "daemon/base/buffer.h"
#include "daemon/channels/verbs/porter.h"
#include "daemon/channels/verbs/queues.h"

/* The longest work request is 2 to this power: long enough for any wire, and short enough to see progress. */
#define REQUEST_BITS_MAX 20
#define POLL_BATCH 32

/* rdma_cm's private data, both ways. */
struct greeting {
    struct ticket ticket;
    uint64_t scratch;
    uint32_t scratch_key;
    uint8_t receives, request_bits;
    uint8_t reserved[2];
};

_Static_assert(sizeof(struct greeting) <= 56, "InfiniBand carries no more in a connection request");

/* One side of the op being posted: the rest of its current piece as the NIC knows it, and what follows. */
struct span {
    uint64_t address, left;
    uint32_t key;
    struct cursor cursor;
};

struct send_queue {
    /* Positions. A slot is free only once its own completion or a later one has been polled. */
    uint64_t posted, freed;
    uint64_t progress_at;              /* the latest completion, or the post that ended an idle time */
    struct op *owners[SEND_DEPTH_MAX]; /* by position; NULL for a request that is no op's */
    struct list waiting, flying;       /* ops: not wholly posted, and wholly */
    uint64_t op_bytes;                 /* of them all */
    bool refused;                      /* a post has failed, so no later completion may count for it */
    bool begun;                        /* the first waiting op has its spans */
    struct span local, remote;
    bool wants_heartbeat;
};

struct stream {
    struct buffer out, in;
    uint32_t credits, owed;
    uint32_t out_slot, in_slot;        /* where the next messages begin */
    uint64_t busy_until[RECEIVES_MAX]; /* the position after the request that sends each slot */
    bool must_greet;
};

struct verbs_connection {
    struct connection base;
    struct node *node;
    struct rail *rail;
    struct list in_verbs;

    /* The control thread's, which uses them without the lock until the connection is established. */
    struct rdma_cm_id *id;
    struct queues queues;
    union endpoint source, target;
    struct ibv_path_data path; /* with the service level of the settings, once it has flags */
    struct greeting ours, theirs;

    struct ibv_qp *qp; /* set before it can reach the peer, and NULL again once it is stopped */
    bool established, destroyed;
    bool may_post;    /* on iWARP the dialer must send first */
    const char *lost; /* why it breaks at the end of the turn */
    uint64_t created;
    uint32_t max_request;

    struct send_queue send;
    struct stream stream;
    struct ibv_wc fetched[POLL_BATCH]; /* from the CQ, and still to be handled */
    int fetched_count;                 /* negative if the CQ has failed */

    struct porter *porter; /* which posts and polls in place of the engine, or NULL */
    struct list in_porter, in_due;
    uint64_t unloaded_at;

    struct poller poller;
    struct watch watch;
    struct timer pulse;
    struct task turn_end, dial, teardown;
};

/* The position after a flying op's last request. */
static inline uint64_t *op_end(struct op *op)
{
    return &op->scratch[0];
}

static inline uint64_t connect_patience(const struct node *node)
{
    return MAX(node->options.peer_timeout / 2, 2 * SECOND);
}

/* connection.c */
struct verbs_connection *connection_attach(struct lane *lane);
/* rdma_cm has connected it, and theirs is checked. */
void connection_establish(struct verbs_connection *connection, bool dialled);
/* Breaks the lane at the end of the turn, after a last look at the completions. why must last. */
void connection_lose(struct verbs_connection *connection, const char *why);
/* Breaks the lane now. The culprit, if there is one, fails rather than being tried again. */
void connection_break(struct verbs_connection *connection, const char *why, struct op *culprit);
/* There may be something to post: the engine does at the end of its turn, or the porter. */
void connection_attend(struct verbs_connection *connection);
/* Gives it back to the engine, if a porter has it. */
void connection_recall(struct verbs_connection *connection);

/* cm.c: any failure breaks the lane, later. */
void connection_dial(struct lane *lane, unsigned remote_rail, const union endpoint *source,
                     const union endpoint *target);

/* post.c: posts what there is room for. On a porter, the connection may be freed on return. */
void connection_post(struct verbs_connection *connection);

/* complete.c */
void completions_init(struct verbs_connection *connection);
/* These three need no lock. The first two return whether there is something to handle; if not, the second has
 * seen to it that the channel will have an event once there is. */
bool completions_fetch(struct verbs_connection *connection);
bool completions_arm_and_fetch(struct verbs_connection *connection);
void completions_take_event(struct verbs_connection *connection);
/* Handles those fetched; or, on the engine, all that have come. The connection may be destroyed on return. */
void completions_handle(struct verbs_connection *connection);
void completions_drain(struct verbs_connection *connection);

/* stream.c. The second makes a blank request carry the message that the first has found. */
bool stream_has_message(const struct verbs_connection *connection);
void stream_fill_request(struct verbs_connection *connection, struct ibv_send_wr *request);
/* Returns what is wrong, or NULL. The connection may be destroyed on return. */
const char *stream_receive(struct verbs_connection *connection, const struct ibv_wc *completion);
