/* The exchanges by which a group forms, all through rank 0. They wait, without the lock. Each returns false
 * once the group has a fault, which rank 0 passes on to all who wait for it. */
#pragma once

#include "client-lib/groups/group.h"

struct rendezvous {
    gpurdma_group *group;
    uint64_t deadline;
    gpurdma_peer root; /* rank 0, on the other ranks */
    struct card card;
    struct card *cards; /* by rank */
};

/* The same with the thread's last error. */
bool rendezvous_fail_here(struct rendezvous *rendezvous, int status);

/* On rank 0: waits for a hello from every rank. */
bool rendezvous_collect(struct rendezvous *rendezvous);
/* On the others. */
bool rendezvous_hello(struct rendezvous *rendezvous);
/* Gives every rank all the cards. */
bool rendezvous_share_cards(struct rendezvous *rendezvous);
/* Gives every rank each rank's value. */
bool rendezvous_share(struct rendezvous *rendezvous, uint32_t own, uint32_t *values);
/* On rank 0, after a fault. */
void rendezvous_tell_fault(struct rendezvous *rendezvous);
