#include "tests/chaos/verdict.h"

#include <errno.h>

#include "tests/support/scene.h"

/* For how long a fault is still felt after its end. */
#define AFTERMATH (SLACK_MS * MILLISECOND)
/* A shorter gap between two faults may not be enough to get over the first. */
#define BREATH (500 * MILLISECOND)
/* An idle link is lost after half the peer timeout of silence. The rest is for a loaded machine. */
#define LONG_SILENCE (PEER_TIMEOUT_MS / 4 * MILLISECOND)
/* A restarted daemon waits 2 s for tokens to be restated. */
#define LONG_PAUSE SECOND
#define FAULTS_SEARCHED 256U

#define KIND(name) (1U << FAULT_##name)
#define SILENCES (KIND(DAEMON_FROZEN) | KIND(LINKS_STALLED))
#define PAUSES (KIND(AGENT_FROZEN) | KIND(CLIENT_FROZEN))
#define BREAKS (KIND(LINKS_CUT) | KIND(LINKS_FRAYED))
#define DELAYS (SILENCES | PAUSES | KIND(DAEMON_RESTARTED) | KIND(DAEMON_KILLED))
#define ANY_KIND (~0U)

struct inquiry {
    struct board *board;
    const struct parties *parties;
    uint64_t from, until;
    unsigned home, nodes; /* sets */
};

struct findings {
    unsigned count;
    uint64_t duration, earliest;
};

static bool is_party(const struct parties *parties, unsigned life)
{
    bool found = parties->self->number == life;
    for (unsigned i = 0; i < parties->count; i++)
        found |= parties->others[i]->number == life;
    return found;
}

static struct findings find(const struct inquiry *inquiry, unsigned kinds, unsigned nodes)
{
    struct findings found = {.earliest = UINT64_MAX};
    unsigned count = inquiry->board->fault_count;
    for (unsigned i = count - MIN(count, FAULTS_SEARCHED); i < count; i++) {
        const struct fault *fault = board_fault(inquiry->board, i);
        uint64_t ended = fault->ended;
        ended = ended ? MIN(ended, inquiry->until) : inquiry->until;
        if (!(kinds >> fault->kind & 1) || !(nodes >> fault->node & 1) || ended < inquiry->from ||
            fault->began > ended || (fault->life && !is_party(inquiry->parties, fault->life)))
            continue;
        found.count++;
        found.duration += ended - fault->began;
        found.earliest = MIN(found.earliest, fault->began);
    }
    return found;
}

static struct inquiry inquire(struct board *board, const struct parties *parties, uint64_t since)
{
    unsigned home = 1U << parties->self->node;
    struct inquiry inquiry = {board, parties, since - AFTERMATH, clock_now(), home, home};
    for (unsigned i = 0; i < parties->count; i++)
        inquiry.nodes |= 1U << parties->others[i]->node;
    /* Whoever was frozen, cut off or without a daemon gets over an earlier fault only afterwards. */
    for (;;) {
        struct findings delays = find(&inquiry, DELAYS, inquiry.nodes);
        if (!delays.count || delays.earliest - BREATH >= inquiry.from)
            return inquiry;
        inquiry.from = delays.earliest - BREATH;
    }
}

static bool holds_on_a_node(const struct inquiry *inquiry, unsigned nodes,
                            bool (*holds)(const struct inquiry *, unsigned node))
{
    for (unsigned node = 1; node <= nodes; node *= 2)
        if (node & nodes && holds(inquiry, node))
            return true;
    return false;
}

static bool has_crashed(const struct inquiry *inquiry, unsigned node)
{
    return find(inquiry, KIND(DAEMON_KILLED), node).count;
}

static bool restated_late(const struct inquiry *inquiry, unsigned node)
{
    return find(inquiry, KIND(DAEMON_KILLED) | KIND(DAEMON_RESTARTED), node).count &&
           find(inquiry, PAUSES | KIND(DAEMON_FROZEN), node).duration > LONG_PAUSE;
}

static bool lost_two_agents(const struct inquiry *inquiry, unsigned node)
{
    return find(inquiry, KIND(AGENT_KILLED), node).count >= 2;
}

/* A stopping daemon that does not reach a peer cannot ask it to wait. Nor can it settle a signal there, or
 * in the staged memory of a frozen client. */
static bool left_unheard(const struct inquiry *inquiry, unsigned nodes)
{
    unsigned obstacles = KIND(CLIENT_FROZEN);
    if (inquiry->nodes != inquiry->home)
        obstacles |= SILENCES | BREAKS | KIND(DAEMON_KILLED);
    unsigned count = inquiry->board->fault_count;
    for (unsigned i = count - MIN(count, FAULTS_SEARCHED); i < count; i++) {
        const struct fault *stop = board_fault(inquiry->board, i);
        struct inquiry meanwhile = *inquiry;
        meanwhile.from = stop->began - BREATH;
        meanwhile.until = stop->ended ?: inquiry->until;
        if (stop->kind == FAULT_DAEMON_RESTARTED && nodes >> stop->node & 1 &&
            meanwhile.until >= inquiry->from && find(&meanwhile, obstacles, inquiry->nodes).count)
            return true;
    }
    return false;
}

/* A new daemon waits for another that is restarting only until the peer timeout. */
static bool restarted_slowly(const struct inquiry *inquiry)
{
    struct findings absences = find(inquiry, KIND(DAEMON_KILLED) | KIND(DAEMON_RESTARTED), inquiry->nodes);
    return absences.count >= 2 && absences.duration > PEER_TIMEOUT_MS * MILLISECOND;
}

static bool lost_a_link(const struct inquiry *inquiry)
{
    unsigned far = inquiry->parties->mutual ? inquiry->nodes : inquiry->nodes & ~inquiry->home;
    return inquiry->nodes != inquiry->home &&
           (holds_on_a_node(inquiry, far, has_crashed) || left_unheard(inquiry, inquiry->nodes) ||
            restarted_slowly(inquiry) ||
            find(inquiry, SILENCES | KIND(LINKS_FRAYED), inquiry->nodes).duration > LONG_SILENCE);
}

static bool lost_a_party(const struct parties *parties, bool only_by_closing)
{
    for (unsigned i = 0; i < parties->count; i++)
        if (parties->others[i]->leaving || (parties->others[i]->doomed && !only_by_closing))
            return true;
    return false;
}

bool verdict_explains(struct board *board, const struct parties *parties, int status, uint64_t since)
{
    struct inquiry inquiry = inquire(board, parties, since);
    switch (-status) {
    case ECONNRESET:
        return holds_on_a_node(&inquiry, parties->mutual ? inquiry.nodes : inquiry.home, has_crashed) ||
               left_unheard(&inquiry, inquiry.home);
    case EHOSTUNREACH:
        /* To an endpoint, its neighbour's daemon is a peer's daemon too. */
        return lost_a_link(&inquiry) || (parties->mutual && has_crashed(&inquiry, inquiry.home));
    case EOWNERDEAD:
        return lost_a_party(parties, false) ||
               (parties->mutual && holds_on_a_node(&inquiry, inquiry.nodes, restated_late));
    case EKEYREVOKED:
        return !parties->mutual &&
               (lost_a_party(parties, false) || holds_on_a_node(&inquiry, inquiry.nodes, restated_late));
    case ECANCELED:
        return parties->mutual && lost_a_party(parties, true);
    case EIO:
        return holds_on_a_node(&inquiry, inquiry.nodes, lost_two_agents);
    default:
        return false;
    }
}

bool verdict_daemon_was_away(struct board *board, const struct life *self, uint64_t since)
{
    const struct parties alone = {.self = self};
    struct inquiry inquiry = inquire(board, &alone, since);
    return find(&inquiry, KIND(DAEMON_KILLED) | KIND(DAEMON_RESTARTED), inquiry.home).count;
}

bool verdict_anything_struck(struct board *board, const struct parties *parties, uint64_t since)
{
    struct inquiry inquiry = inquire(board, parties, since);
    return lost_a_party(parties, false) || find(&inquiry, ANY_KIND, inquiry.nodes).count;
}

bool verdict_mate_was_frozen(struct board *board, const struct life *self)
{
    uint64_t now = clock_now();
    unsigned count = board->fault_count;
    for (unsigned i = count - MIN(count, FAULTS_SEARCHED); i < count; i++) {
        const struct fault *fault = board_fault(board, i);
        uint64_t ended = fault->ended ?: now;
        if (fault->kind == FAULT_CLIENT_FROZEN && fault->node == self->node && fault->life != self->number &&
            ended + AFTERMATH > now && ended > fault->began + BREATH)
            return true;
    }
    return false;
}

uint64_t verdict_plain_silence_ms(struct board *board, const struct life *self, const struct life *other,
                                  uint64_t since, uint64_t until)
{
    const struct parties parties = {.self = self, .count = 1, .others = {other}};
    struct inquiry inquiry = inquire(board, &parties, since);
    unsigned far = inquiry.nodes & ~inquiry.home;
    inquiry.from -= AFTERMATH;
    inquiry.until = until;
    if (find(&inquiry, KIND(DAEMON_RESTARTED) | PAUSES | KIND(DAEMON_FROZEN), inquiry.nodes).count != 1)
        return 0;
    inquiry.from = since;
    struct findings frozen = find(&inquiry, KIND(DAEMON_FROZEN), far);
    return frozen.count ? (frozen.duration - (since - MIN(since, frozen.earliest))) / MILLISECOND : 0;
}
