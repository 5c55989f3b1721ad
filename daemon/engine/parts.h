/* What spread.c and relaying.c share. */
#pragma once

#include "daemon/engine/spread.h"

typedef uint64_t member_set;
#define for_each_member(index, set)                                                                          \
    for (member_set rest_ = (set), index; rest_ && ((index) = (member_set)__builtin_ctzll(rest_), true);     \
         rest_ &= rest_ - 1)

struct spread {
    struct client *client;
    uint64_t part_limit;
    member_set present, started, moving, riding;
    bool gathering;
    struct list parts, ended;
    unsigned relayed_parts;
    struct task running;
    struct timer gathering_timer;
    unsigned count;
    struct {
        struct transfer *transfer;
        unsigned own_parts, shared_parts;
    } members[RING_FAN_OUT_MAX];
};

struct part {
    struct errand errand;
    struct spread *spread;
    struct list link;
    uint64_t position, size;
    member_set members;  /* those that still care */
    member_set sent_for; /* of a relayed part, else 0 */
    struct ring_result result;
};

static inline member_set only_member(uint64_t index)
{
    return (member_set)1 << index;
}

/* spread.c. Returns NULL when out of memory. */
struct part *part_new(struct spread *spread, member_set members, uint64_t position, uint64_t size);
struct order part_order(const struct transfer *member, uint64_t size);
/* Starts a member's own part of at most size bytes, with these RING_* flags added. Returns how many bytes, or
 * 0 if the member has failed. */
uint64_t part_start_own(struct spread *spread, uint64_t index, uint64_t position, uint64_t size,
                        uint8_t flags);
void member_fail(struct transfer *member, uint64_t position, enum cause cause);

/* relaying.c. Members that cannot ride on are taken out of spread->riding. */
void relaying_start_parts(struct spread *spread);
void relaying_end_part(struct spread *spread, const struct part *part, uint64_t index);
