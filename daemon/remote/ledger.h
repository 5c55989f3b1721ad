/* What two daemons keep about each other for the length of a session: grants, holders and atomics. */
#pragma once

#include "daemon/engine/loop.h"
#include "proto/cause.h"
#include "proto/peer.pb-c.h"

struct link;

struct ledger {
    struct grant *grants;       /* the peer's, that clients here have attached */
    struct list holders;        /* the gates here that the peer holds */
    struct list questions;      /* the peer's messages that wait for their answer */
    struct atomic_slots *sent;  /* our atomics */
    struct atomic_log *applied; /* the peer's */
    uint64_t last_drain;
    struct timer fence_timer;
    bool settled; /* the peer has answered our Stopping */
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
