/* What a client holds. Locks are taken in this order: progress, setup, mutex, requests.lock, arena.lock. */
#pragma once

#include "client-lib/error.h"
#include "client-lib/link.h"
#include "client-lib/messages/registrations.h"
#include "client-lib/progress/progress.h"
#include "client-lib/region.h"
#include "client-lib/requests.h"
#include "client-lib/staged.h"

struct gpurdma_client {
    unsigned forks; /* process_forks when it was opened */
    struct progress progress;
    struct registrations registrations;
    struct requests requests;
    struct streams *streams; /* made on first need, under the progress lock */

    pthread_mutex_t setup; /* held while something is made on first need and told to the daemon */
    struct staged staged;

    pthread_mutex_t mutex; /* guards what follows */
    pthread_cond_t changed;
    struct link link;
    struct list prepared;
    /* All that a restarted daemon is told again. The trees are tsearch's. */
    struct handles handles;
    struct list attachments, ports;
    struct list devices;
    bool devices_are_served; /* by this connection's daemon, though it may still be being restated to */
    void *mappings, *grants, *leases, *names;
};

/* How many forks lie between this process and the one that loaded the library. */
extern unsigned process_forks __attribute__((visibility("hidden")));

static inline int client_check(const gpurdma_client *client)
{
    if (unlikely(!client))
        return fail_null("client");
    if (unlikely(client->forks != process_forks))
        return fail(-ECHILD, "this handle was made before a fork; open a new client in the child");
    return 0;
}

static inline int region_check(const gpurdma_region *region, const char *argument)
{
    return unlikely(!region) ? fail_null(argument) : client_check(region->client);
}
