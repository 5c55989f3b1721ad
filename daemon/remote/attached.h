/* Peers' grants that clients here have attached. One is resolved on demand, and again after it has been
 * drained or its session has ended; no refusal is remembered. */
#pragma once

#include "daemon/memory/grant.h"
#include "daemon/peers/link.h"

/* Returns a reference, or NULL when out of memory. */
struct grant *attached_get(struct link *link, const struct grant_id *id);
struct grant *attached_find(struct link *link, const struct grant_id *id);
/* Its last reference is gone. */
void attached_forget(struct grant *grant);
/* CAUSE_NONE if it is resolved; else asks, and returns CAUSE_RETRY. A refusal comes through attached_fail. */
enum cause attached_demand(struct grant *grant);
bool attached_resolved(struct link *link, const struct grant_id *id, const Peer__Resolved *resolved);
/* Ends the transfers that use it, and whatever waits for it. */
void attached_fail(struct grant *grant, enum cause cause);
void attached_ask_again(struct link *link);
void attached_end(struct link *link, enum cause cause);
