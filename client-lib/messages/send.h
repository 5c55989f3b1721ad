/* Sends: their order, the choice of protocol, and the wait for word of delivery. */
#pragma once

#include "client-lib/messages/endpoint.h"

/* In its request's room. The tag and the data are in the request itself. */
struct send {
    struct list link; /* in its peer's queue, or among those being delivered */
    struct peer *peer;
    struct payload payload;
    struct departure *departure; /* while it is a long one under way */
    struct prefetch *prefetch;   /* while it is a small one that is being read from a GPU */
    uint64_t position;           /* the end of its last record, once that is written; else 0 */
    struct send_options {
        uint16_t flags; /* GPURDMA_WITH_DATA, GPURDMA_BUFFERED, GPURDMA_UNTIL_MATCHED */
        uint8_t topic;
        int8_t priority;
    } options;
    bool carried; /* the request's bytes are a copy's */
    uint32_t id;  /* of a long one that is being delivered; else 0 */
};

_Static_assert(sizeof(struct send) <= LOCAL_ROOM_BYTES, "a send fits in its request");

static inline struct local *send_local(const struct send *send)
{
    return container_of(send, struct local, room);
}

static inline struct send_options send_options_of(const struct gpurdma_copy_opts *opts)
{
    if (!opts)
        return (struct send_options){0};
    return (struct send_options){(uint16_t)opts->flags, (uint8_t)opts->topic, (int8_t)opts->priority};
}

/* Makes a send of a running request whose tag and data are set. It takes the payload. */
void send_carried(struct local *local, struct peer *peer, const struct payload *payload,
                  struct send_options options);
/* Its last record ends at this position, and its buffers are no longer read. */
void send_written(struct send *send, uint64_t position, bool urgent);
/* It ends at once, unless a GPU is reading its buffers. */
void send_end(struct send *send, enum cause cause);
/* Those that a running request may yet read, or NULL if it is no such send. */
const struct payload *send_buffers(const struct local *local);

/* Begins queued sends. Returns false if one waits for room. */
bool sends_write(struct peer *peer);
void sends_confirm(struct peer *peer);
/* The receive has failed, although the message's last record was written before that was known here. */
void sends_take_refusal(struct peer *peer, uint32_t id, enum cause cause);
void sends_fail(struct peer *peer, enum cause cause);
/* For a closing endpoint. Spares what is as good as sent, and returns whether nothing is left to deliver. */
bool sends_wind_down(struct peer *peer);
/* Nothing else is to be done, so it asks for word of delivery wherever no answer is expected to bring it. */
void sends_urge(gpurdma_endpoint *endpoint);
