/* One try at a control connection: resolve the name, find an address that answers, secure the line, and
 * exchange Hellos. On the control thread, with the lock; the I/O happens later, without it. */
#pragma once

#include "daemon/peers/address.h"
#include "daemon/peers/line.h"
#include "daemon/peers/link.h"

#define CHECK_THE_PEER "check that gpurdmad runs there, its --listen and --advertise, and any firewall"

struct dial;

/* Called with the lock, and never from within dial_start. After answered or failed, the dial is gone. */
struct dial_handler {
    /* Completes the Hello that is about to be sent. May be NULL. */
    void (*greet)(void *owner, Peer__Hello *hello);
    /* The Hello is well formed and has a version in common with us. The line is now the owner's. */
    void (*answered)(void *owner, struct line *line, const Peer__Hello *hello,
                     const union endpoint *endpoint);
    /* definite: the daemon is not there, as opposed to a try that was interrupted. */
    void (*failed)(void *owner, const struct failure *failure, bool definite);
};

/* A dial has no time limit of its own. Returns NULL when out of memory. */
struct dial *dial_start(struct node *node, const char *address, const struct dial_handler *handler,
                        void *owner);
/* Right after dial_start: where else the same daemon listens. */
void dial_add_others(struct dial *dial, const struct endpoints *others);
/* dial may be NULL. */
void dial_cancel(struct dial *dial);
bool dial_has_greeted(const struct dial *dial);

/* "cannot reach the daemon at ADDRESS: WHAT; REMEDY" */
void set_unreachable(struct failure *failure, const char *address, const char *what, const char *remedy);
