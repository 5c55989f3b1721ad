/* Job labels follow their requests to other nodes. RDMA passes the owner's CPU by, so no frame could carry
 * them; instead a daemon tells each busy peer, twice a second, how much each of its jobs has moved there. */
#pragma once

#include <jansson.h>

#include "daemon/engine/loop.h"
#include "proto/peer.pb-c.h"

struct client;
struct link;

/* A link's. Zero it to begin. */
struct untold_visits {
    struct visit *table;
    struct timer timer;
};

void visits_count(struct link *link, const struct client *client, uint64_t bytes);
void visits_link_ended(struct link *link);

void visits_receive(struct link *link, const Peer__Visits *visits);
json_t *visits_report(const struct node *node);
void visits_close(struct node *node);
