/* A peer's pair begins, is interrupted, and ends. */
#include "client-lib/messages/outbox.h"
#include "client-lib/messages/pipe.h"
#include "client-lib/messages/receive.h"
#include "client-lib/messages/send.h"

void peer_adopt(struct peer *peer, struct pair *pair)
{
    static const uint64_t first_limits[CREDIT_KINDS] = {FIRST_BYTES_LIMIT, FIRST_OFFERS_LIMIT, PIPE_WINDOW};
    for (unsigned kind = 0; kind < CREDIT_KINDS; kind++) {
        peer->allowances[kind] = (struct allowance){.limit = first_limits[kind]};
        peer->accounts[kind] = (struct account){.limit = first_limits[kind], .window = first_limits[kind]};
    }
    pair->owner = peer;
    peer->pair = pair;
    peer->interruptions = peer->promised = peer->piped = 0;
    peer->gone = peer->greeted = peer->heard = false;
    peer->credit_due = true;
    peer->gaps |= peer->open_gaps;
    pipe_drop_unread(peer);
    peer_review(peer);
    outbox_pump(peer);
    progress_rouse(peer->endpoint->progress);
}

int peer_connect(struct peer *peer)
{
    if (peer->pair || peer->gone)
        return 0;
    struct pair *pair;
    int status = pair_connect(peer->endpoint->port, &peer->address, &pair);
    if (status == 0)
        peer_adopt(peer, pair);
    return status;
}

void peer_interrupt(struct peer *peer, enum cause cause)
{
    peer->trouble = cause;
    peer->troubles++;
    peer->users++;
    sends_fail(peer, cause);
    receives_fail(peer, cause);
    peer_unuse(peer);
    progress_announce(peer->endpoint->progress);
}

/* A pair that was refused from the start has lost only what this side wrote. */
static unsigned gaps_left(const struct peer *peer, enum cause cause)
{
    bool had_begun = peer->greeted || cause == CAUSE_ENDPOINT_GONE || cause == CAUSE_PAIR_LOST;
    return (peer->promised > pair_delivered(peer->pair) ? GAP_SENDS : 0) |
           (had_begun || peer->piped ? GAP_PUTS : 0) | (had_begun ? GAP_GETS : 0);
}

void peer_end(struct peer *peer, enum cause cause)
{
    struct pair *pair = peer->pair;
    sends_confirm(peer);
    peer->open_gaps = gaps_left(peer, cause);
    peer->pair = NULL;
    peer->session++;
    arrivals_orphan(peer);
    /* Anything else, such as a wrong key, can be mended, so the next request tries again. */
    peer->gone = cause == CAUSE_ENDPOINT_GONE || cause == CAUSE_PROTOCOL || cause == CAUSE_VERSION;
    outbox_empty(peer);
    peer->users++;
    peer_interrupt(peer, cause);
    if (peer->endpoint->closing && pair_delivered(pair) < MAX(peer->promised, peer->piped))
        pair_leave(pair);
    else
        pair_close(pair);
    /* The other side takes this one for gone until it hears from it. */
    if (cause == CAUSE_PAIR_LOST && !peer->endpoint->closing)
        peer_connect(peer);
    peer_unuse(peer);
}

void peer_fail(const struct peer *peer, struct local *local, enum cause cause, const char *what)
{
    char name[ADDRESS_TEXT_MAX];
    local->peer = peer->number;
    local_fail(peer->endpoint->progress, local, cause, "the %s %s failed: %s", what,
               address_describe(&peer->address, name), cause_text(cause));
}

int peer_fail_call(const struct peer *peer, enum cause cause, const char *what)
{
    char name[ADDRESS_TEXT_MAX];
    return fail(cause_status(cause), "the %s %s failed: %s", what, address_describe(&peer->address, name),
                cause_text(cause));
}
