/* What an endpoint holds. Everything in this folder is under the progress lock, unless it says otherwise. */
#pragma once

#include "client-lib/client.h"
#include "client-lib/messages/ferry.h"
#include "client-lib/messages/match.h"
#include "client-lib/messages/peer.h"

struct gpurdma_endpoint {
    gpurdma_client *client;
    struct progress *progress;
    struct port *port;
    struct driver driver;
    struct peers peers;
    struct match_queue posted, unmatched;
    struct list unconfirmed; /* peers whose sends wait for word of delivery, which has not been urged */
    struct list unpumped;    /* peers that have more to write, and room for it */
    struct ferry ferry;
    uint64_t budgets[CREDIT_KINDS]; /* of each sender */

    uint64_t orphaned; /* the credit that waiting messages had taken on pairs that have ended */
    struct gpurdma_endpoint_info info; /* but for what waits, which the queues count */
    struct list carriers;              /* copies whose message is still to be sent */
    unsigned unfinished;               /* long messages, and their chores */
    bool closing;
    struct alarm outage; /* set while this node has no daemon */

    pthread_mutex_t pipe_mutex; /* taken without the progress lock, for what follows */
    struct list pipe_shuttles;

    struct match_queue claimed; /* messages, with the claim in the place of the tag */
};

static inline int endpoint_check(const gpurdma_endpoint *endpoint)
{
    return unlikely(!endpoint) ? fail_null("endpoint") : client_check(endpoint->client);
}

/* Without the lock. As options_read, for a send or a receive. */
int endpoint_read_options(const gpurdma_endpoint *endpoint, const struct gpurdma_copy_opts **opts,
                          struct gpurdma_copy_opts *room);

/* Tells the program that a request's message goes in fragments rather than as a planned copy. */
void endpoint_fall_back(gpurdma_endpoint *endpoint, struct local *local, const char *why)
    __attribute__((cold));

static inline void endpoint_finished_one(gpurdma_endpoint *endpoint)
{
    if (--endpoint->unfinished == 0 && endpoint->closing)
        progress_announce(endpoint->progress);
}
