/* A send of several records, from its envelope to its last. */
#pragma once

#include "client-lib/messages/send.h"

struct departure {
    uint32_t id;
    enum { DEPARTURE_OFFERED, DEPARTURE_STREAMING, DEPARTURE_COPYING, DEPARTURE_PLACED } state;
    enum cause failure;
    struct send *send;
    struct list link;       /* in its peer's streams, while it has something to write */
    uint64_t wanted, sent;  /* of its bytes */
    struct ferry_job fetch; /* from a GPU */
    struct placement *placement;
    UT_hash_handle hh; /* in its peer's table, until it has failed */
};

/* Takes a send from the queue, and pushes or offers it. False if there is no room for the envelope. */
bool departure_begin(struct send *send, bool pushed);
struct departure *departure_find(struct peer *peer, uint32_t id);
/* Writes one record of the peer's first stream. False if there is no stream or no room. */
bool departure_write_next(struct peer *peer);

/* Takes an accept record, which is this process's own copy. False if it makes no sense. */
bool departure_accept(struct departure *departure, const struct accept_record *record, uint32_t bytes);
/* Its placement is over and holds nothing: the bytes are in place, must go in fragments, or are lost. */
void departure_placed(struct departure *departure);
void departure_fall_back(struct departure *departure, const char *why);
void departure_lost(struct departure *departure, enum cause cause);

/* The send ends once nothing reads its buffers. */
void departure_fail(struct departure *departure, enum cause cause, bool tell_receiver);
void departure_cancel_unless(struct peer *peer, bool (*is_spared)(const struct send *send));
