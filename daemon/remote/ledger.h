/* What two daemons keep about each other for the length of a session: grants, holders and atomics. */
#pragma once

#include "daemon/engine/loop.h"
#include "daemon/monitor/visits.h"
#include "daemon/names/names.h"
#include "proto/cause.h"
#include "proto/peer.pb-c.h"

struct lane;
struct link;

struct ledger {
    struct grant *grants;       /* the peer's, that clients here have attached */
    struct list holders;        /* the gates here that the peer holds */
    struct list draining;       /* those that it has been asked to drain, oldest first */
    struct list questions;      /* the peer's messages that wait for their answer */
    struct atomic_slots *sent;  /* our atomics */
    struct atomic_log *applied; /* the peer's */
    struct proxy *proxy;        /* for the peer's errands */
    struct trunk *trunk;        /* the pairs of endpoints on it */
    struct load load;
    struct untold_visits visits;
    struct link_names names;
    uint64_t last_drain, last_resolve;
    struct timer fence_timer;
    bool peer_stopping;  /* so nothing new is begun */
    bool settled;        /* the peer has answered our Stopping */
    unsigned awaits_ops; /* questions that are answered when ops end */
};

void ledger_init(struct link *link);
/* Whether anything still refers to the link. */
bool ledger_is_used(const struct link *link);
/* The link has a control connection, new or in place of another: repeats what may have been lost. */
void ledger_connected(struct link *link);
/* A message from Resolve on. Returns false if the peer broke the protocol. */
bool ledger_receive(struct link *link, const Peer__Message *message);
/* The session is over and its lanes are broken, or none could be begun. With CAUSE_RETRY, for an announced
 * restart, requests wait for the next session; with any other cause they fail, as link->failure describes. */
void ledger_end(struct link *link, enum cause cause);

/* Wraps the body in a Message and sends it. */
void ledger_send(struct link *link, Peer__Message__BodyCase kind, ProtobufCMessage *body);
/* Whether a connection broke with work on it, and the peer may not have noticed yet. */
bool ledger_has_lost_work(struct link *link);
/* The channels on which new work can begin, or 0 if it has to wait. */
unsigned link_networks(struct link *link);
/* The best lane of one of those, which stays the same until a rail dies, returns or is drained. It is down
 * only if all are. */
struct lane *link_lane(struct link *link, unsigned channel, unsigned priority);
/* Walks the link's lanes, from NULL to NULL. */
struct lane *link_next_lane(struct link *link, const struct lane *lane);

/* This daemon is stopping: tells the peer, which answers by setting settled. */
void ledger_announce_stop(struct link *link);
/* Then cuts the peer off for good, without a word about grants: they go on under the next daemon. */
void ledger_cut_off(struct link *link);
