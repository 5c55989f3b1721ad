/* Sweeps keep a chunk that was handed on, and never answered, from landing after it has been sent again.
 *
 * A connection's fence does not reach such a chunk: it may be with the owner's GPU, disk or client, or with a
 * third daemon that runs it as an errand. Only the owner can tell when it is over. So each errand names the
 * epoch of its destination's grant, and a daemon runs none of an earlier epoch than it knows. To sweep, the
 * owner begins a new epoch, has the grant's holders drain the old ones or fences them, and waits for its own
 * channels. No clock is involved, so a daemon may be frozen for any time. */
#pragma once

#include "daemon/engine/transfer.h"
#include "daemon/peers/link.h"

/* The sender's side. No copy to the grant begins until the owner has answered. With an epoch of 0, no errand
 * is in doubt. */
void sweep_ask(struct grant *grant, uint64_t epoch);
void sweeps_ask_again(struct link *link);
void sweep_answered(struct grant *grant, const Peer__Sweep *swept);
bool sweep_is_awaited(const struct side *side);
/* For a transfer whose sides are resolved. CAUSE_RETRY means that a waiter should try again. */
enum cause sweep_admit(struct transfer *transfer);

/* The owner's side. Beginning does nothing if that epoch is over already. */
void sweep_begin(struct grant *grant, uint64_t epoch);
bool sweep_is_done(const struct grant *grant);

/* The owner's and the holders'. */
void sweep_enter_epoch(struct grant *grant, uint64_t epoch);
bool sweep_has_stale_writers(const struct grant *grant);
