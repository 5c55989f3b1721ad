/* What this process may do with its own addresses, so that a peer's request never makes it fault. */
#pragma once

#include "proto/basics.h"

/* A snapshot, taken on first need. Zero it to begin. */
struct protections {
    struct protection *ranges;
    size_t count, capacity;
    bool asked; /* the first range may do without */
};

/* Returns the access (ACCESS_*) that the whole range allows, or a negative errno if it cannot all be read. */
int protections_access(struct protections *protections, const void *address, size_t size);
void protections_free(struct protections *protections);
