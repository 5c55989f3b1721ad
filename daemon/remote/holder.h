/* The owner's record of peers that may reach memory without passing its gates, and the fence against them.
 *
 * When a gate closes, each holder is asked to drain. One that has not answered within 500 ms loses its data
 * connections, and gets no new ones until it has. */
#pragma once

#include "daemon/memory/grant.h"
#include "daemon/peers/link.h"

/* For a grant's gate, or with a NULL grant for a lease's. Adding a holder twice does nothing. */
enum cause holder_add(struct link *link, struct gate *gate, const struct grant_id *grant, uint64_t lease);
void holder_forget(struct link *link, struct gate *gate);
/* The gate has just been closed. */
void holders_drain(struct gate *gate);
/* The open grant's epoch has just begun. */
void holders_tell_epoch(struct grant *grant);
/* Or have been fenced. */
bool holders_have_drained(const struct gate *gate);
void holder_drained(struct link *link, const Peer__Drained *drained);
void holders_ask_again(struct link *link);
void holders_init(struct link *link);
/* The link has no data connection, and will have none in this session. */
void holders_end(struct link *link);
