/* A chunk takes a piece of a transfer through the plan's steps, one op at a time. */
#pragma once

#include "daemon/control/client.h"
#include "daemon/engine/transfer.h"
#include "daemon/memory/staging.h"

struct chunk {
    struct transfer *transfer;
    struct list in_transfer;
    const uint8_t *step;
    uint64_t position;
    uint64_t step_started;
    unsigned cost;
    bool emptied;      /* it gave back staging that a later step needs, so it will begin again */
    struct lane *lane; /* if its bytes cross a network */
    bool queued;       /* they count against the pace of that lane's rail */
    bool unanswered;   /* when it lost its connection, so its bytes may be on their way */
    struct waiter fence_waiter;
    struct claim src_slot, dst_slot;
    struct pass src_pass, dst_pass;
    struct buffer forwarding; /* the op's body */
    uint64_t epoch;           /* that the body names */
    struct op op;
};

static inline struct node *chunk_node(const struct chunk *chunk)
{
    return chunk->transfer->client->node;
}

static inline bool chunk_is_relayed(const struct chunk *chunk)
{
    return buffer_size(&chunk->transfer->riders);
}

void chunk_take_step(struct chunk *chunk);
void chunk_drop_window(struct chunk *chunk);
/* What it waits for from now on is not its rail, which must not look slow to others for that. */
void chunk_leave_queue(struct chunk *chunk, bool crossed);

/* Starts a chunk of size bytes at transfer->next, and advances that. */
enum cause chunk_start(struct transfer *transfer, const uint8_t *steps, uint32_t size);

/* Gives back the slots and windows that the chunks hold while they wait for another. Returns whether any. */
bool chunks_give_back_staging(struct transfer *transfer);

/* For a transfer that is ending. */
void chunks_withdraw(struct transfer *transfer);
void chunks_break_connection(struct transfer *transfer);
bool chunks_hold_report(const struct transfer *transfer);
bool chunks_are_writing(const struct transfer *transfer);
bool chunks_may_land(const struct transfer *transfer);
