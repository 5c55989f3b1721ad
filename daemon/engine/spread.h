/* A spread moves the bytes of transfers that span regions or share a source, by cutting them into parts:
 * plain transfers between one region and another. The members themselves only apply their words and report.
 */
#pragma once

#include "daemon/engine/transfer.h"

/* A part that takes longer than part_limit (0: no limit) fails its member. Returns NULL when out of memory.
 * The spread frees itself once it has no members. */
struct spread *spread_new(struct client *client, uint64_t part_limit);
/* Before the transfer begins. The members have one size and one source; there are RING_FAN_OUT_MAX at most.
 */
void spread_add(struct spread *spread, struct transfer *transfer);
/* The member is resolved and checked. When its bytes have all been moved, transfer_resume is called. */
void spread_start(struct transfer *transfer);
/* The member is ending. transfer_advance is called when its parts have ended. */
void spread_withdraw(struct transfer *transfer);
bool spread_holds_report(const struct transfer *transfer);
bool spread_may_land(const struct transfer *transfer);
void spread_leave(struct transfer *transfer);
