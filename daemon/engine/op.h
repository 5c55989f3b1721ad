/* An op is one chunk's passage over one hop, or one call to a peer. Channels carry them out. */
#pragma once

#include "daemon/channels/file/loan.h"
#include "daemon/memory/region.h"

struct buffer;

enum op_kind {
    OP_COPY,   /* between two regions of this node */
    OP_WRITE,  /* from src here to dst on a peer */
    OP_READ,   /* from src on a peer to dst here */
    OP_ATOMIC, /* on the word at dst */
    OP_OPEN_READ,
    OP_OPEN_WRITE,
    OP_COMMIT,
    OP_CHECK_LEASE,
    OP_SYNC,       /* the file at dst is made durable */
    OP_FORWARD,    /* the peer copies from src to a region that may be on a third node */
    OP_OPEN_RELAY, /* a window that belongs to no region */
    OP_RELAY,      /* the peer passes the window's bytes on to several destinations */
};

struct place {
    struct region *region;
    struct extent extent; /* checked, and within extent_fit */
};

/* A slot of a peer's staging that stands in for a region which the network cannot reach. */
struct window {
    uint32_t id; /* 0: none */
    uint32_t rkey;
    uint64_t address;
    uint32_t generation; /* of the lane: windows end with their connection */
};

struct word_op {
    uint32_t kind; /* enum atomic_kind */
    uint32_t slot;
    uint64_t serial;
    uint64_t operand, expected, previous;
};

struct op {
    struct list link; /* the channel's, from start until it finishes the op */
    void (*done)(struct op *op);
    enum op_kind kind;
    enum cause cause;
    uint32_t size; /* not 0 for COPY, WRITE and READ */
    uint8_t priority;
    bool streaming;  /* the whole copy is far larger than the cache */
    bool durable;    /* a sync follows the whole copy */
    bool plain;      /* COPY_PLAIN */
    bool own_source; /* src is the requester's own region */
    /* The channel gathers or scatters that side's pieces in bulk: TCP through a buffer, the GPU by a kernel.
     */
    bool pack_src, pack_dst;
    struct place src, dst;
    struct loan loan; /* made by reading a file into a slot, and used by writing that slot over TCP */

    /* For a peer. With a window, the remote place's extent is contiguous from 0 in that window. */
    struct lane *lane;
    struct list in_lane;
    struct grant *grant;
    uint32_t member, call;
    uint64_t lease;
    struct window window;
    struct word_op word;

    struct buffer *body; /* what follows the target in a FORWARD or RELAY frame */
    bool may_land;       /* an errand's answer: bytes that it failed to deliver are still about */

    uint64_t scratch[16]; /* the channel's */
};

/* Ends the op: it touches its memory no more. done is called later on the engine, never from in here. */
static inline void op_finish(struct node *node, struct op *op, enum cause cause)
{
    op->cause = cause;
    list_append(&node->engine.finished_ops, &op->link);
}
