#include "daemon/rails/choice.h"

#include "daemon/peers/link.h"

#define PACE_MEMORY_BYTES (16 * MIB)
/* A rail that has had no chunk for this long gets one, in case it has become faster. */
#define PACE_STALE (2 * SECOND)

/* Chunks go to the rails of the highest rank that are up. */
enum rank { RANK_UNUSABLE, RANK_DRAINED, RANK_STANDBY, RANK_NORMAL };

bool link_rail_is_drained(const struct link *link, unsigned rail)
{
    const struct nic *nic = &link->node->nics->at[rail];
    unsigned bit = link->rails[rail].remote_rail + (nic->channel == CHANNEL_TCP ? RAILS_MAX : 0);
    return nic->drained || (link->peer_drained >> bit & 1);
}

/* Beside interfaces, it carries data only if they were found by themselves and it is none of them. */
static enum rank rank_of_default_route(const struct link *link)
{
    if (link->keeps_to_interfaces)
        return link->awaits_interfaces || !link->node->options.rails.tcp_fallback ? RANK_UNUSABLE
                                                                                  : RANK_STANDBY;
    if (!link->default_interface)
        return RANK_NORMAL;
    if (link_rail_is_drained(link, link->default_interface))
        return RANK_DRAINED;
    return link->rails[link->default_interface].paired ? RANK_STANDBY : RANK_NORMAL;
}

static enum rank rank_of(const struct link *link, unsigned rail)
{
    if (!link->rails[rail].paired)
        return RANK_UNUSABLE;
    enum rank rank = rail == default_route(link->node) ? rank_of_default_route(link) : RANK_NORMAL;
    return rank && link_rail_is_drained(link, rail) ? RANK_DRAINED : rank;
}

/* With a priority of PRIORITY_COUNT, rails count whether or not they are up. */
static uint32_t best_rails(const struct link *link, unsigned channel, unsigned priority, enum rank least)
{
    const struct node *node = link->node;
    unsigned end = channel == CHANNEL_VERBS ? node->rail_count : node->nics->count;
    uint32_t rails = 0;
    for (unsigned rail = channel == CHANNEL_VERBS ? 0 : node->rail_count; rail < end; rail++) {
        bool up = priority == PRIORITY_COUNT || link->rails[rail].lanes[priority].up;
        enum rank rank = up ? rank_of(link, rail) : RANK_UNUSABLE;
        if (rank < least)
            continue;
        rails = (rank > least ? 0 : rails) | 1U << rail;
        least = rank;
    }
    return rails;
}

uint32_t link_stripe_rails(const struct link *link, unsigned channel, unsigned priority)
{
    return best_rails(link, channel, priority, RANK_DRAINED);
}

unsigned link_networks(struct link *link)
{
    if (link->state != LINK_UP || link->probing || link->ledger.peer_stopping)
        return 0;
    if (!link->pairing)
        return CHANNEL_TCP;
    bool falls_back = link->node->options.rails.tcp_fallback;
    if (best_rails(link, CHANNEL_VERBS, PRIORITY_COUNT, falls_back ? RANK_NORMAL : RANK_DRAINED))
        return CHANNEL_TCP | CHANNEL_VERBS;
    return falls_back ? CHANNEL_TCP : 0;
}

static uint32_t usable_rails(struct link *link, unsigned channel, unsigned priority)
{
    return link_stripe_rails(link, channel, priority)
               ?: best_rails(link, channel, PRIORITY_COUNT, RANK_DRAINED);
}

struct lane *link_lane(struct link *link, unsigned channel, unsigned priority)
{
    uint32_t rails = usable_rails(link, channel, priority);
    if (!rails && channel == CHANNEL_VERBS) {
        if (!link->node->options.rails.tcp_fallback)
            return &link->rails[0].lanes[priority];
        rails = usable_rails(link, CHANNEL_TCP, priority);
    }
    /* Where the default route must not be used, an interface's lane that is down stands for none. */
    unsigned rail =
        rails ? (unsigned)__builtin_ctz(rails) : default_route(link->node) + link->keeps_to_interfaces;
    return &link->rails[rail].lanes[priority];
}

/* In ns a MiB, or 0 if it is not known. */
static uint64_t slowness(const struct pace *pace)
{
    return pace->bytes ? MAX(pace->ns * KIB / (pace->bytes / KIB + 1), 1) : 0;
}

static uint64_t least_slowness(const struct link *link, uint32_t rails)
{
    uint64_t least = UINT64_MAX;
    for (; rails; rails &= rails - 1) {
        uint64_t known = slowness(&link->rails[__builtin_ctz(rails)].pace);
        least = known ? MIN(least, known) : least;
    }
    return least == UINT64_MAX ? MILLISECOND : least;
}

/* A rail that has stopped is as slow as its wait so far shows. */
static uint64_t time_to_end(const struct pace *pace, uint64_t now, uint32_t size, uint64_t fastest)
{
    uint64_t waited = now - pace->progress_at;
    if (!pace->queued && waited > PACE_STALE)
        return (fastest + 1) * size / MIB + 1;
    uint64_t each_mib = pace->bytes ? slowness(pace) : fastest;
    return MAX(each_mib * pace->queued / MIB, pace->queued ? waited : 0) + each_mib * size / MIB;
}

static unsigned soonest_rail(const struct link *link, uint32_t rails, uint32_t size, const struct home *home)
{
    const struct node *node = link->node;
    uint64_t fastest = least_slowness(link, rails), soonest = UINT64_MAX;
    unsigned best = 0;
    for (; rails; rails &= rails - 1) {
        unsigned rail = (unsigned)__builtin_ctz(rails);
        uint64_t time = time_to_end(&link->rails[rail].pace, node->now, size, fastest) *
                        (2 + locality_distance(node->nics->locality, home, rail));
        if (time < soonest) {
            soonest = time;
            best = rail;
        }
    }
    return best;
}

struct lane *stripe_begin(struct link *link, unsigned channel, unsigned priority, uint32_t size,
                          const struct home *home)
{
    uint32_t rails = link_networks(link) & channel ? link_stripe_rails(link, channel, priority) : 0;
    if (!rails)
        return NULL;
    bool has_choice = (rails & (rails - 1)) && size >= STRIPE_BYTES_MIN;
    unsigned rail = has_choice ? soonest_rail(link, rails, size, home) : (unsigned)__builtin_ctz(rails);
    struct lane *lane = &link->rails[rail].lanes[priority];
    struct pace *pace = &link->rails[rail].pace;
    if (!pace->queued)
        pace->progress_at = link->node->now;
    pace->queued += size;
    pace->in_flight += size;
    return lane;
}

void stripe_end(struct lane *lane, uint32_t size)
{
    lane->link->rails[lane->rail].pace.in_flight -= size;
}

void stripe_dequeue(struct lane *lane, uint32_t size, bool crossed)
{
    struct pace *pace = &lane->link->rails[lane->rail].pace;
    uint64_t now = lane->link->node->now;
    pace->queued -= size;
    if (crossed && size >= STRIPE_BYTES_MIN) {
        pace->bytes += size;
        pace->ns += now - pace->progress_at;
    }
    if (pace->bytes > PACE_MEMORY_BYTES) {
        pace->bytes /= 2;
        pace->ns /= 2;
    }
    if (size >= STRIPE_BYTES_MIN)
        pace->progress_at = now;
}

bool link_has_spare(const struct link *link, unsigned channels)
{
    const struct nics *nics = link->node->nics;
    unsigned count = 0;
    for (unsigned rail = 0; rail < nics->count; rail++)
        count += (nics->at[rail].channel & channels) && link->rails[rail].paired;
    return count > 1;
}

uint64_t lane_patience(const struct lane *lane)
{
    return lane->link->node->options.peer_timeout / 10 * (link_has_spare(lane->link, lane->channel) ? 3 : 8);
}

void lane_give_up(struct lane *lane)
{
    struct link_rail *rail = &lane->link->rails[lane->rail];
    for (struct lane *other = rail->lanes; other < rail->lanes + PRIORITY_COUNT; other++)
        if (other == lane || link_has_spare(lane->link, lane->channel))
            lane_break(other, "the rail is silent");
}

void link_tell_drained(struct link *link)
{
    const struct node *node = link->node;
    Peer__Draining draining = PEER__DRAINING__INIT;
    for (unsigned rail = 0; rail < node->nics->count; rail++) {
        if (rail < default_route(node))
            draining.rails |= (uint32_t)node->nics->at[rail].drained << rail;
        else
            draining.interfaces |= (uint32_t)node->nics->at[rail].drained << (rail - default_route(node));
    }
    if (node->nics->ever_drained)
        ledger_send(link, PEER__MESSAGE__BODY_DRAINING, &draining.base);
}

void link_hear_drained(struct link *link, const Peer__Draining *draining)
{
    link->peer_drained = (draining->rails & ((1U << RAILS_MAX) - 1)) | draining->interfaces << RAILS_MAX;
    engine_changed(link->node);
}
