/* The frames of data connections. Either daemon calls, and the other answers each call once, in any order.
 * Over TCP all frames share the stream. Over verbs, frames are a stream through a ring, and WRITE and READ
 * are RDMA operations instead. */
#pragma once

#include "proto/layout/layout.h"
#include "proto/token.h"

#define WIRE_VERSION 1U
#define WIRE_VERSION_OLDEST 1U
#define WIRE_CALLS_MAX 4096U    /* unanswered on one connection */
#define WIRE_ATOMIC_SLOTS 1024U /* unanswered on one link */
#define WIRE_CHUNK_MAX (4 * MIB)

enum frame_type {
    FRAME_PING = 1,   /* no answer */
    FRAME_WRITE,      /* frame_target, an extent, then size bytes; answered by DONE */
    FRAME_READ,       /* frame_target, an extent; answered by DATA, or by DONE with a cause */
    FRAME_OPEN_READ,  /* frame_target, an extent: stage these bytes in a window; answered by WINDOW or DONE */
    FRAME_OPEN_WRITE, /* frame_target, an extent: set a window aside for these bytes; answered likewise */
    FRAME_COMMIT,     /* frame_target: move the window's bytes to their region and free it; DONE */
    FRAME_DROP,       /* frame_target: free the window; no answer */
    FRAME_ATOMIC,     /* frame_atomic; answered by VALUE, or by DONE with a cause */
    FRAME_CHECK_LEASE, /* frame_target: is it open, and tell me when it closes; DONE */
    FRAME_DONE,
    FRAME_DATA, /* size bytes follow */
    FRAME_WINDOW,
    FRAME_VALUE,
    FRAME_SYNC, /* frame_target: make the file durable; DONE */
    /* frame_target, a frame_destination, an extent: copy these bytes there. Answered by VALUE with the path
     * that they took, or by DONE with a cause. */
    FRAME_FORWARD,
    FRAME_OPEN_RELAY, /* frame_target: set a window aside that belongs to no region; WINDOW or DONE */
    /* frame_target, then as many frame_destinations as its member says: copy the window's bytes to each, and
     * free it. Answered by VALUE with a bit for each that failed, or by DONE with a cause. */
    FRAME_RELAY,
    FRAME_PAIRS, /* entries (pair_wire.h); no answer */
};

enum {
    FRAME_STREAMING = 1, /* the whole copy is far larger than the cache */
    FRAME_PACK = 2,      /* gather or scatter the extent's pieces in bulk */
    FRAME_PLAIN = 128,   /* COPY_PLAIN */
    FRAME_MAY_LAND = 4,  /* answering a FORWARD or RELAY: bytes that failed may yet arrive */
};

struct frame {
    uint8_t type;
    uint8_t flags;
    uint16_t cause;
    uint32_t length; /* of the frame and its body, a multiple of 8; payload is not counted */
    uint32_t call;
    uint32_t size; /* of the chunk */
};

struct frame_target {
    struct frame frame;
    struct grant_id grant;
    uint64_t lease;
    uint32_t member; /* which region of the grant */
    uint32_t window; /* if not 0, the bytes are this window's, and the grant is not looked at */
};

/* The owner keeps each slot's last serial and answer, so it recognises a call that is repeated. */
struct frame_atomic {
    struct frame_target target;
    uint64_t serial;
    uint32_t slot;
    uint32_t kind;
    uint64_t offset, operand, expected;
};

struct frame_window {
    struct frame frame;
    uint32_t window;
    uint32_t rkey;
    uint64_t address;
};

struct frame_value {
    struct frame frame;
    uint64_t value;
};

/* Its node's address follows, padded with NULs, and then an extent. */
struct frame_destination {
    struct node_id node;
    struct grant_id grant;
    uint64_t epoch; /* the grant's, as the requester knew it */
    uint64_t lease;
    uint32_t member;
    uint32_t copy_flags;
    uint16_t require_channels, avoid_channels;
    uint32_t address_bytes, extent_bytes;
    uint32_t reserved;
};

#define FRAME_DESTINATION_MAX (sizeof(struct frame_destination) + ADDRESS_MAX + EXTENT_BYTES_MAX)
#define FRAME_LENGTH_MAX (48 * KIB)
