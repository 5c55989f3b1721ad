/* Every access to memory passes the gates of its region, its grant and its lease. A closed gate lets nobody
 * in, and is quiet once those inside have left and the peers that hold it have drained or been fenced. */
#pragma once

#include "proto/cause.h"
#include "proto/list.h"

struct node;
struct region;
struct grant;
struct lease;

struct gate {
    enum cause closed;
    unsigned inside;
    struct list holders; /* struct holder */
};

static inline void gate_init(struct gate *gate)
{
    *gate = (struct gate){0};
    list_init(&gate->holders);
}

static inline bool gate_is_quiet(const struct gate *gate)
{
    return gate->inside == 0 && list_empty(&gate->holders);
}

void gate_leave(struct node *node, struct gate *gate);

/* The gates on the way to some memory. While inside them, none of the three is freed. */
struct pass {
    struct region *region;
    struct grant *grant; /* NULL for the client's own memory */
    struct lease *lease; /* or NULL */
};

/* Enters all of the gates, or none and returns why. A lease must be the region owner's. */
enum cause pass_enter(struct pass *pass, struct region *region, struct grant *grant, uint64_t lease);
/* Does nothing for a zeroed pass, or a second time. */
void pass_leave(struct pass *pass);
