/* Which of a link's rails carries what. link_networks and link_lane, in ledger.h, are defined here too. */
#pragma once

#include "daemon/rails/locality.h"
#include "proto/peer.pb-c.h"

/* Smaller chunks all take link_lane, and say nothing about a rail's speed. */
#define STRIPE_BYTES_MIN (32 * KIB)

struct lane;
struct link;

/* How fast a link's rail works off the chunks that it is given. */
struct pace {
    uint64_t in_flight;   /* bytes of the chunks that have one of its lanes */
    uint64_t queued;      /* of those, the ones that are waiting for the rail */
    uint64_t progress_at; /* when a chunk ended, or came to an empty queue */
    uint64_t bytes, ns;   /* of the latest chunks, the older ones counting less */
};

/* The rails that a channel's chunks go to now, a bit each. If they have no lane up, none. */
uint32_t link_stripe_rails(const struct link *link, unsigned channel, unsigned priority);
/* The lane on which a chunk would end soonest, or NULL if the channel has none to offer. Its bytes count as
 * queued until stripe_dequeue, and as in flight until stripe_end. */
struct lane *stripe_begin(struct link *link, unsigned channel, unsigned priority, uint32_t size,
                          const struct home *home);
void stripe_dequeue(struct lane *lane, uint32_t size, bool crossed);
void stripe_end(struct lane *lane, uint32_t size);

/* At either end. */
bool link_rail_is_drained(const struct link *link, unsigned rail);
/* Whether the link has another rail, of one of these channels, than the one that fails. */
bool link_has_spare(const struct link *link, unsigned channels);
/* For how long a lane's calls may meet silence: not long if another rail can take them over. */
uint64_t lane_patience(const struct lane *lane);
/* The lane has been silent for that long, so the rail is dead. */
void lane_give_up(struct lane *lane);

void link_tell_drained(struct link *link);
void link_hear_drained(struct link *link, const Peer__Draining *draining);
