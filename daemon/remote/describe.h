#pragma once

#include "daemon/memory/grant.h"
#include "daemon/peers/link.h"

/* Answers a Resolve: with the open grant's regions and keys, or with the cause. */
void describe_grant(struct link *link, struct grant_id id, uint64_t serial, const struct grant *grant,
                    enum cause cause);
