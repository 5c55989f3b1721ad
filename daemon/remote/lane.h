/* A lane is a link's place for one data connection: one for each channel, rail and priority. It outlives its
 * connections, and keeps the calls that are under way in both directions. */
#pragma once

#include "daemon/engine/op.h"
#include "daemon/remote/id_table.h"
#include "proto/wire.h"

struct connection;

/* None of them breaks the lane or finishes an op from within: a failure shows at the end of the turn. */
struct connection_ops {
    /* Queues a frame of frame->length bytes. */
    void (*send)(struct connection *connection, const struct frame *frame);
    /* Takes an OP_WRITE or OP_READ, and ends it with lane_finish once the bytes are visible. */
    void (*start)(struct connection *connection, struct op *op);
    /* On any thread. On return the connection touches no memory and no op, and the peer can reach no memory
     * through it. The lane finishes the ops. */
    void (*destroy)(struct connection *connection);
};

struct connection {
    const struct connection_ops *ops;
    struct lane *lane;
};

struct lane {
    struct link *link;
    uint8_t channel, rail, priority;
    struct connection *connection; /* or NULL */
    bool up;
    uint32_t generation; /* counts connections */
    uint64_t down_since; /* when it last stopped being up */
    bool encrypted;
    uint64_t ticket_serial; /* the latest that was signed or accepted, see link.h */
    uint64_t up_serial;     /* that of the latest connection that came up */
    bool unfenced;          /* that connection has ended here, and the peer may still be reading it */
    bool lost_writes;       /* and it had transfers under way */
    bool fence_held;        /* the peer has destroyed its end; not so if the session ended first */

    struct list ops;     /* ours, on the connection */
    struct list backlog; /* ours, beyond WIRE_CALLS_MAX */
    struct id_table calls, windows;
    struct list commissions; /* the peer's errands */
};

void lane_init(struct lane *lane, struct link *link, unsigned channel, unsigned rail, unsigned priority);
/* Breaks the connection that the lane has, and gives it this one. That must happen before the peer can reach
 * memory through it, and before the peer is told that it is accepted. Not on a fenced link. */
void lane_attach(struct lane *lane, struct connection *connection);
/* Both sides have attached the connection, so its predecessor is fenced and work can go on. */
void lane_set_up(struct lane *lane);
/* Destroys the connection, if any, and asks the peer to do the same; its ops end with CAUSE_RETRY. Then calls
 * link_lane_down. */
void lane_break(struct lane *lane, const char *why);

/* For connections. lane_receive takes a whole frame, 8-byte aligned, of a length between the header's and
 * FRAME_LENGTH_MAX; not WRITE, READ or DATA. If it returns false, the peer broke the protocol: break the
 * lane. */
bool lane_receive(struct lane *lane, const struct frame *frame);
void lane_finish(struct op *op, enum cause cause);
struct op *lane_find_call(const struct lane *lane, uint32_t call);
/* Writes an op's frame_target, and its extent where the type has one; out has FRAME_LENGTH_MAX bytes. */
void lane_encode_call(const struct op *op, struct frame_target *out);
/* Where the NIC finds this offset of an op's remote place. Returns how many bytes follow under that key. */
uint64_t lane_remote_key(const struct op *op, uint64_t offset, uint64_t *address, uint32_t *rkey);

/* For the engine. */
void lane_start(struct node *node, struct op *op);
void lane_drop_window(struct lane *lane, struct window *window);
void lane_send(struct lane *lane, const struct frame *frame);
void lane_answer(struct lane *lane, uint32_t call, enum cause cause);
