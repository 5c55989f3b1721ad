/* The verbs channel: rails (a port of an RDMA device each), registration, and reliable connections. */
#pragma once

#include <jansson.h>

#include "daemon/peers/link.h"

/* On the control thread, before the engine starts. Finds the rails, listens on them,
 * and sets node->rail_count, which is 0 without --listen, without options.verbs, or without a device. */
int verbs_open(struct node *node);
/* Without the lock, once the links are gone and the mailbox is drained. On a dead port it can take a minute.
 */
void verbs_close(struct node *node);

/* On a worker, without the lock. They fill region->keys on every rail or on none, and free them. */
int verbs_pin(struct region *region, struct failure *failure);
int verbs_pin_dmabuf(struct region *region, int fd, uint64_t offset, struct failure *failure);
void verbs_unpin(struct region *region);

/* This node's rails for a Hello, node->rail_count of them. Needs no lock. */
Peer__Rail **verbs_rails(const struct node *node);
/* Sets the keys rails and rail_note. */
void verbs_report(struct node *node, json_t *object);

/* On the control thread, each time that the link gets a control connection, and link->dialer is set. For a
 * new session it sets link->probing if both sides have rails. The dialer then pairs rails by probing, brings
 * their lanes up, clears probing, and sends Probed; that takes a bounded time, whatever the network does. */
void verbs_link_start(struct link *link, const Peer__Hello *hello);
void verbs_link_probed(struct link *link);
/* The session is over and its lanes are broken: unpair the rails, and free link->pairing. */
void verbs_link_end(struct link *link);
/* On any thread. Unless the link is fenced, the dialer connects the lane again. A rail with a lane that
 * stays down for the peer timeout is unpaired, so that its work goes elsewhere, and is probed again later. */
void verbs_lane_down(struct lane *lane);
