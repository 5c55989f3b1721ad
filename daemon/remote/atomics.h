/* Signals and atomics on a peer's words, which happen exactly once however often connections break.
 *
 * The caller gives each one a slot and a rising serial, and repeats it until it is answered. The owner keeps
 * the last serial and answer of each slot. Both last as long as the session. */
#pragma once

#include "daemon/remote/lane.h"

/* atomics_sent.c. If the op fails with op->word.serial set, it may have happened. */
void atomics_send(struct op *op);
/* Ends the op now, if it has never been sent. */
void atomics_withdraw(struct op *op);
/* From the lane: CAUSE_RETRY if no answer came. */
void atomics_answered(struct op *op, enum cause cause);
bool atomics_are_settled(const struct link *link);
void atomics_end_sent(struct link *link, enum cause cause);

/* atomics_applied.c */
bool atomics_serve(struct lane *lane, const struct frame_atomic *call);
void atomics_end_applied(struct link *link);
