/* Receives, and the messages that wait for one. */
#pragma once

#include "client-lib/messages/endpoint.h"

/* In its request's room. */
struct receive {
    struct match_entry entry; /* while it is posted */
    struct payload payload;
    gpurdma_endpoint *endpoint;
    struct peer *from;         /* NULL for any */
    struct incoming *incoming; /* while a long message is being received */
    bool drops;                /* its message, which is no truncation */
};

_Static_assert(sizeof(struct receive) <= LOCAL_ROOM_BYTES, "a receive fits in its request");

/* A whole message, followed by its bytes, or the first member of a struct incoming. */
struct arrival {
    struct match_entry entry;
    struct peer *peer;
    uint64_t tag, data, bytes;
    uint32_t session; /* the peer's when it came */
    uint8_t kind;     /* of its first record */
    uint8_t flags;    /* RECORD_* */
    bool claimed;
};

_Static_assert(sizeof(struct arrival) + 2 * sizeof(size_t) <= WHOLE_OVERHEAD, "its sender pays for it");

static inline struct local *receive_local(const struct receive *receive)
{
    return container_of(receive, struct local, room);
}

static inline void receive_unpost(gpurdma_endpoint *endpoint, struct receive *receive)
{
    match_remove(&endpoint->posted, &receive->entry);
    if (receive->from)
        receive->from->posted--;
}

/* Takes the oldest posted receive that matches, or returns NULL. */
static inline struct receive *receives_take(gpurdma_endpoint *endpoint, const struct match_key *message)
{
    struct match_entry *entry = match_receive(&endpoint->posted, message);
    if (!entry)
        return NULL;
    struct receive *receive = container_of(entry, struct receive, entry);
    receive_unpost(endpoint, receive);
    return receive;
}

static inline void receive_describe(struct receive *receive, const struct arrival *arrival)
{
    struct local *local = receive_local(receive);
    local->peer = arrival->peer->number;
    local->tag = arrival->tag;
    local->data = arrival->data;
    local->message_bytes = arrival->bytes;
    local->flags = arrival->flags & RECORD_HAS_DATA ? GPURDMA_HAS_DATA : 0;
}

void receive_truncated(struct receive *receive, const struct peer *peer) __attribute__((cold));

/* As much of the described message as fits is in the buffers. */
static inline void receive_succeed(struct receive *receive, const struct peer *peer)
{
    struct local *local = receive_local(receive);
    payload_free(&receive->payload);
    local->bytes = MIN(local->message_bytes, receive->payload.bytes);
    if (likely(local->bytes == local->message_bytes) || receive->drops)
        local_end(receive->endpoint->progress, local, CAUSE_NONE);
    else
        receive_truncated(receive, peer);
}

/* Those of a running request, or NULL if it is no receive. */
const struct payload *receive_buffers(const struct local *local);
/* The peer may be NULL. */
void receive_fail(struct receive *receive, const struct peer *peer, enum cause cause);

void incoming_take_whole(struct receive *receive, const struct arrival *arrival, const void *bytes);

static inline void receive_whole(struct receive *receive, const struct arrival *arrival, const void *bytes)
{
    receive_describe(receive, arrival);
    if (unlikely(payload_on_gpu(&receive->payload) && arrival->bytes)) {
        incoming_take_whole(receive, arrival, bytes);
        return;
    }
    payload_write(&receive->payload, 0, bytes, MIN(arrival->bytes, receive->payload.bytes));
    receive_succeed(receive, arrival->peer);
}

/* Puts a message among those that wait. */
void arrival_keep(struct arrival *arrival);
/* Takes it from there again, and frees its sender's credit. */
void arrival_withdraw(struct arrival *arrival);
/* Frees the credit of one that has been matched at once. */
void arrival_release_credit(const struct arrival *arrival);

/* Its pair ends, and its messages stay. */
void arrivals_orphan(struct peer *peer);
/* Fails the receives that wait for this peer alone, and those that are taking its messages. */
void receives_fail(struct peer *peer, enum cause cause);
/* For a closing endpoint: cancels the posted receives; and, once no pair is left, frees the messages. */
void receives_cancel_posted(gpurdma_endpoint *endpoint);
void arrivals_free(gpurdma_endpoint *endpoint);
