/* Opening, driving and closing an endpoint. */
#include "client-lib/messages/endpoint.h"

#include <inttypes.h>
#include <stdio.h>

#include "client-lib/messages/carried.h"
#include "client-lib/messages/inbox.h"
#include "client-lib/messages/outbox.h"
#include "client-lib/messages/pipe.h"
#include "client-lib/messages/receive.h"
#include "client-lib/messages/registrations.h"
#include "client-lib/messages/send.h"
#include "client-lib/options.h"
#include "client-lib/sized.h"
#include "client-lib/streams/streams.h"
#include "proto/shm.h"

#define DEFAULT_BUDGET (32 * MIB)
#define BUDGET_MAX (1024 * 1024 * MIB)
#define BUDGET_EACH_OFFER (FIRST_BYTES_LIMIT / FIRST_OFFERS_LIMIT)
#define NEWS_EACH_TURN 16
#define FLUSH_MS 2000
#define OUTAGE_TIME (250 * MILLISECOND)

int endpoint_read_options(const gpurdma_endpoint *endpoint, const struct gpurdma_copy_opts **opts,
                          struct gpurdma_copy_opts *room)
{
    int status = options_read(endpoint->client, opts, room);
    if (status == 0 && *opts && unlikely((*opts)->message || (*opts)->signal || (*opts)->lease))
        return fail(-EINVAL, "only a copy can carry a signal or a message, or name a lease; leave it out");
    return status;
}

static struct peer *welcome(gpurdma_endpoint *endpoint, struct pair *pair)
{
    struct peer *peer = endpoint->closing ? NULL : peers_get(endpoint, &pair->address);
    if (peer)
        peer_adopt(peer, pair);
    else
        pair_close(pair);
    return peer;
}

static inline void serve(struct peer *peer)
{
    struct pair *pair = peer->pair;
    enum cause cause = inbox_read(peer) ?: pair->ended;
    if (unlikely(cause)) {
        if (cause == CAUSE_PROTOCOL)
            pair_break(pair);
        peer_end(peer, cause);
        return;
    }
    if (!list_empty(&peer->delivering))
        sends_confirm(peer);
    if (unlikely(pair->interruptions != peer->interruptions)) {
        peer->interruptions = pair->interruptions;
        peer_interrupt(peer, pair->interrupted_by);
    }
    if (unlikely(outbox_has_work(peer)))
        outbox_pump(peer);
    if (unlikely(peer->endpoint->closing))
        progress_announce(peer->endpoint->progress);
}

static void pump_on(gpurdma_endpoint *endpoint)
{
    struct list peers;
    list_take(&peers, &endpoint->unpumped);
    for (struct peer *peer; (peer = list_pop(&peers, struct peer, unpumped));)
        outbox_pump(peer);
}

static bool poll_endpoint(struct driver *driver)
{
    gpurdma_endpoint *endpoint = container_of(driver, gpurdma_endpoint, driver);
    struct pair *news[NEWS_EACH_TURN];
    unsigned count = port_poll(endpoint->port, news, NEWS_EACH_TURN);
    for (unsigned i = 0; i < count; i++) {
        struct peer *peer = likely(news[i]->owner) ? news[i]->owner : welcome(endpoint, news[i]);
        if (likely(peer))
            serve(peer);
    }
    bool worked = count;
    if (unlikely(!list_empty(&endpoint->unpumped))) {
        pump_on(endpoint);
        worked = true;
    }
    if (unlikely(ferry_has_work(&endpoint->ferry)))
        worked |= ferry_poll(&endpoint->ferry);
    if (!worked && !list_empty(&endpoint->unconfirmed))
        sends_urge(endpoint);
    return worked;
}

static bool arm_endpoint(struct driver *driver)
{
    gpurdma_endpoint *endpoint = container_of(driver, gpurdma_endpoint, driver);
    if (!list_empty(&endpoint->unconfirmed))
        sends_urge(endpoint);
    return list_empty(&endpoint->unpumped) && !ferry_has_work(&endpoint->ferry) && port_arm(endpoint->port);
}

/* Two endpoints on this node that have been introduced need no daemon. */
static void lose_daemon(struct driver *driver)
{
    gpurdma_endpoint *endpoint = container_of(driver, gpurdma_endpoint, driver);
    const struct peers *peers = &endpoint->peers;
    alarm_set(endpoint->progress, &endpoint->outage, clock_now() + OUTAGE_TIME);
    for (uint32_t i = 0; i < peers->count; i++) {
        struct peer *peer = peers->slots[i].peer;
        if (peer && peer->pair &&
            (!peer->pair->on_this_node || pair_delivered(peer->pair) < peer->pair->out.position)) {
            sends_confirm(peer);
            peer_interrupt(peer, CAUSE_DAEMON_LOST);
        }
    }
}

/* Requests that are made while the daemon stays away must end too. */
static void check_outage(struct alarm *alarm)
{
    gpurdma_endpoint *endpoint = container_of(alarm, gpurdma_endpoint, outage);
    struct requests *requests = &endpoint->client->requests;
    yield_lock(&requests->lock);
    bool away = requests->mode == REQUESTS_REFUSED;
    yield_unlock(&requests->lock);
    if (away)
        lose_daemon(&endpoint->driver);
}

static void close_driver(struct driver *driver)
{
    gpurdma_endpoint_close(container_of(driver, gpurdma_endpoint, driver));
}

static void init(gpurdma_endpoint *endpoint, gpurdma_client *client, uint64_t budget)
{
    uint64_t seed;
    random_fill(&seed, sizeof(seed));
    endpoint->client = client;
    endpoint->progress = &client->progress;
    endpoint->driver = (struct driver){
        .poll = poll_endpoint, .arm = arm_endpoint, .daemon_lost = lose_daemon, .close = close_driver};
    endpoint->outage.fire = check_outage;
    endpoint->budgets[CREDIT_BYTES] = budget;
    endpoint->budgets[CREDIT_OFFERS] = budget / BUDGET_EACH_OFFER;
    endpoint->budgets[CREDIT_PIPE] = PIPE_WINDOW;
    match_init(&endpoint->posted, seed);
    match_init(&endpoint->unmatched, seed);
    match_init(&endpoint->claimed, seed);
    list_init(&endpoint->peers.departed);
    list_init(&endpoint->unconfirmed);
    list_init(&endpoint->unpumped);
    list_init(&endpoint->carriers);
    list_init(&endpoint->pipe_shuttles);
    ferry_init(&endpoint->ferry, endpoint->progress);
    pthread_mutex_init(&endpoint->pipe_mutex, NULL);
}

int gpurdma_endpoint_open(gpurdma_client *client, const struct gpurdma_endpoint_opts *opts,
                          gpurdma_endpoint **endpoint)
{
    struct gpurdma_endpoint_opts options;
    int status = client_check(client);
    if (status == 0)
        status = sized_read(&options, sizeof(options), opts, "gpurdma_endpoint_opts");
    if (status < 0)
        return status;
    if (!endpoint)
        return fail_null("endpoint");
    uint64_t budget = options.unmatched_bytes ?: DEFAULT_BUDGET;
    if (budget < FIRST_BYTES_LIMIT || budget > BUDGET_MAX)
        return fail(-EINVAL, "unmatched_bytes is %" PRIu64 "; choose from 64 KiB to 1 TiB, or 0", budget);
    gpurdma_endpoint *opened = calloc(1, sizeof(*opened));
    if (!opened)
        return fail_memory();
    if ((status = port_open(client, &opened->port)) < 0) {
        free(opened);
        return status;
    }
    init(opened, client, budget);
    progress_lock(opened->progress);
    progress_add_driver(opened->progress, &opened->driver);
    progress_unlock(opened->progress);
    *endpoint = opened;
    return 0;
}

int gpurdma_endpoint_address(gpurdma_endpoint *endpoint, struct gpurdma_address *address)
{
    int status = endpoint_check(endpoint);
    if (status < 0)
        return status;
    if (!address)
        return fail_null("address");
    *address = *port_address(endpoint->port);
    return 0;
}

void endpoint_fall_back(gpurdma_endpoint *endpoint, struct local *local, const char *why)
{
    local->flags |= GPURDMA_FELL_BACK;
    endpoint->info.fell_back++;
    snprintf(endpoint->info.why, sizeof(endpoint->info.why), "%s", why);
}

int gpurdma_endpoint_query(gpurdma_endpoint *endpoint, struct gpurdma_endpoint_info *info)
{
    int status = endpoint_check(endpoint);
    if (status == 0)
        status = info ? sized_check(info, "gpurdma_endpoint_info") : fail_null("info");
    if (status < 0)
        return status;
    progress_lock(endpoint->progress);
    endpoint->info.waiting = endpoint->unmatched.count + endpoint->claimed.count;
    sized_write(info, info->size, &endpoint->info, sizeof(endpoint->info));
    progress_unlock(endpoint->progress);
    return 0;
}

static bool has_no_carriers(void *argument)
{
    return list_empty(&((gpurdma_endpoint *)argument)->carriers);
}

static bool is_flushed(void *argument)
{
    const struct peers *peers = &((gpurdma_endpoint *)argument)->peers;
    bool flushed = true;
    for (uint32_t i = 0; i < peers->count; i++)
        if (peers->slots[i].peer)
            flushed &= sends_wind_down(peers->slots[i].peer);
    return flushed;
}

static bool is_quiet(void *argument)
{
    const gpurdma_endpoint *endpoint = argument;
    return !endpoint->unfinished && !endpoint->ferry.chores;
}

static void begin_closing(gpurdma_endpoint *endpoint)
{
    progress_lock(endpoint->progress);
    endpoint->closing = true;
    receives_cancel_posted(endpoint);
    carriers_cancel(endpoint);
    progress_unlock(endpoint->progress);
}

static void end_pairs(gpurdma_endpoint *endpoint)
{
    progress_lock(endpoint->progress);
    for (uint32_t i = 0; i < endpoint->peers.count; i++) {
        struct peer *peer = endpoint->peers.slots[i].peer;
        if (peer && peer->pair)
            peer_end(peer, CAUSE_CANCELLED);
    }
    arrivals_free(endpoint);
    progress_unlock(endpoint->progress);
}

void gpurdma_endpoint_close(gpurdma_endpoint *endpoint)
{
    if (!endpoint || endpoint->client->forks != process_forks)
        return;
    struct progress *progress = endpoint->progress;
    streams_forget(endpoint->client, endpoint, CAUSE_CANCELLED);
    begin_closing(endpoint);
    progress_await(progress, -1, has_no_carriers, endpoint);
    progress_await(progress, FLUSH_MS, is_flushed, endpoint);
    end_pairs(endpoint);
    progress_await(progress, -1, is_quiet, endpoint);

    progress_lock(progress);
    progress_remove_driver(progress, &endpoint->driver);
    alarm_clear(progress, &endpoint->outage);
    progress_unlock(progress);
    port_close(endpoint->port);
    registrations_flush(endpoint->client);
    ferry_free(&endpoint->ferry);
    pipe_shuttles_free(endpoint);
    peers_free(&endpoint->peers);
    pthread_mutex_destroy(&endpoint->pipe_mutex);
    free(endpoint);
}
