#include "tests/chaos/faults.h"

#include <sys/pidfd.h>

#define BRIEF_MS 900 /* longer than a fence takes, and too short to lose a link */
#define DEAD_CLIENT_MS 1000
#define RUSH_MS 60
#define DECK_MAX 64

enum victim { DAEMON, AGENT, RELAY, CLIENT, VICTIMS };

static const struct card {
    enum fault_kind kind;
    enum victim victim;
    unsigned copies, shortest_ms, longest_ms;
} cards[] = {
    {FAULT_DAEMON_KILLED, DAEMON, 4, 0, BRIEF_MS},
    {FAULT_DAEMON_RESTARTED, DAEMON, 6, 0, BRIEF_MS},
    {FAULT_DAEMON_FROZEN, DAEMON, 5, 10, BRIEF_MS},
    {FAULT_DAEMON_FROZEN, DAEMON, 1, PEER_TIMEOUT_MS / 2, PEER_TIMEOUT_MS + 2 * SLACK_MS},
    {FAULT_AGENT_KILLED, AGENT, 3, 0, 0},
    {FAULT_AGENT_FROZEN, AGENT, 2, 10, 2 * BRIEF_MS},
    {FAULT_LINKS_CUT, RELAY, 6, 0, 0},
    {FAULT_LINKS_FRAYED, RELAY, 3, 100, BRIEF_MS},
    {FAULT_LINKS_STALLED, RELAY, 4, 10, BRIEF_MS},
    {FAULT_LINKS_STALLED, RELAY, 1, PEER_TIMEOUT_MS / 2, PEER_TIMEOUT_MS + BRIEF_MS},
    {FAULT_CLIENT_KILLED, CLIENT, 4, 0, BRIEF_MS},
    {FAULT_CLIENT_CLOSED, CLIENT, 1, 0, 0},
    {FAULT_CLIENT_FROZEN, CLIENT, 3, 10, BRIEF_MS},
    {FAULT_CLIENT_FROZEN, CLIENT, 1, BRIEF_MS, 4 * BRIEF_MS},
};

struct wound {
    struct fault *fault; /* NULL while the victim is well */
    uint64_t heal_at;
    int agent; /* a pidfd */
};

struct havoc {
    struct cluster *cluster;
    const struct card *deck[DECK_MAX];
    unsigned cards_left;
    struct wound wounds[VICTIMS][SEATS]; /* by node, or by seat */
    uint64_t unwell_at[NODES];           /* when its daemon or agent last was */
    struct fault *crashes[NODES];        /* that its clients have not got over */
    uint64_t died_by[NODES];
    uint64_t counts[FAULT_KINDS];
};

struct havoc *havoc_new(struct cluster *cluster)
{
    struct havoc *havoc = scoped_alloc(sizeof(*havoc));
    havoc->cluster = cluster;
    return havoc;
}

uint64_t havoc_count(const struct havoc *havoc, enum fault_kind kind)
{
    return havoc->counts[kind];
}

static const struct card *draw(struct havoc *havoc)
{
    if (!havoc->cards_left)
        for (const struct card *card = cards; card < cards + ARRAY_SIZE(cards); card++)
            for (unsigned i = 0; i < card->copies; i++)
                havoc->deck[havoc->cards_left++] = card;
    const struct card **place = &havoc->deck[random_below(&havoc->cluster->random, havoc->cards_left)],
                      *card = *place;
    *place = havoc->deck[--havoc->cards_left];
    return card;
}

/* Returns a pidfd, or -1 if the node has no agent now. */
static int open_agent(const struct daemon *daemon)
{
    uint64_t mark = cleanup_mark();
    pid_t pid = (pid_t)json_integer_value(json_at(daemon_report(daemon, "status"), "agent.pid"));
    cleanup_to(mark);
    return pid > 0 ? pidfd_open(pid, 0) : -1;
}

static bool can_strike(struct havoc *havoc, const struct card *card, unsigned place)
{
    struct wound *wound = &havoc->wounds[card->victim][place];
    bool ends = card->kind == FAULT_DAEMON_KILLED || card->kind == FAULT_DAEMON_RESTARTED ||
                card->kind == FAULT_CLIENT_KILLED || card->kind == FAULT_CLIENT_CLOSED;
    if (wound->fault || (ends && place == STEADY))
        return false;
    if (card->victim != AGENT)
        return true;
    if (havoc->wounds[DAEMON][place].fault)
        return false;
    wound->agent = open_agent(havoc->cluster->nodes[place].daemon);
    return wound->agent >= 0;
}

static void inflict_on_client(struct cluster *cluster, enum fault_kind kind, unsigned seat)
{
    struct life *life = cluster_life(cluster, seat);
    life->leaving = kind == FAULT_CLIENT_CLOSED;
    life->doomed = kind == FAULT_CLIENT_KILLED;
    if (!life->leaving)
        process_signal(cluster->workers[seat]->process, life->doomed ? SIGKILL : SIGSTOP);
}

static void inflict_on_node(struct cluster *cluster, const struct wound *wound)
{
    const struct node *node = &cluster->nodes[wound->fault->node];
    switch (wound->fault->kind) {
    case FAULT_DAEMON_KILLED:
        process_signal(node->daemon->process, SIGKILL);
        break;
    case FAULT_DAEMON_RESTARTED:
        process_signal(node->daemon->process, SIGTERM);
        break;
    case FAULT_DAEMON_FROZEN:
        process_signal(node->daemon->process, SIGSTOP);
        break;
    case FAULT_AGENT_KILLED:
    case FAULT_AGENT_FROZEN:
        pidfd_send_signal(wound->agent, wound->fault->kind == FAULT_AGENT_KILLED ? SIGKILL : SIGSTOP, NULL,
                          0);
        break;
    case FAULT_LINKS_CUT:
        relay_cut(node->relay);
        break;
    case FAULT_LINKS_FRAYED:
        relay_cut_every(node->relay, 8 * KIB + random_size(&cluster->random, MIB));
        break;
    default:
        relay_stall(node->relay, true);
    }
}

static void inflict(struct havoc *havoc, const struct card *card, unsigned place)
{
    struct cluster *cluster = havoc->cluster;
    struct board *board = cluster->board;
    struct wound *wound = &havoc->wounds[card->victim][place];
    const struct life *life = card->victim == CLIENT ? cluster_life(cluster, place) : NULL;
    board_start_rush(board, RUSH_MS);
    sleep_ms(random_below(&cluster->random, RUSH_MS * 2 / 3));

    wound->fault = board_fault(board, board->fault_count);
    *wound->fault = (struct fault){.kind = card->kind,
                                   .node = life ? life->node : place,
                                   .life = life ? life->number : 0,
                                   .began = clock_now()};
    board->fault_count++;
    havoc->counts[card->kind]++;
    uint64_t lasts_ms =
        card->shortest_ms + random_below(&cluster->random, card->longest_ms - card->shortest_ms + 1);
    wound->heal_at = wound->fault->began + lasts_ms * MILLISECOND;
    if (life)
        inflict_on_client(cluster, card->kind, place);
    else
        inflict_on_node(cluster, wound);
}

void havoc_strike(struct havoc *havoc)
{
    const struct card *card = draw(havoc);
    unsigned places = card->victim == CLIENT ? SEATS : NODES,
             first = random_below(&havoc->cluster->random, places);
    for (unsigned i = 0; i < places; i++) {
        if (can_strike(havoc, card, (first + i) % places)) {
            inflict(havoc, card, (first + i) % places);
            return;
        }
    }
}

static bool lists_client(const struct daemon *daemon, pid_t pid)
{
    uint64_t mark = cleanup_mark();
    json_t *clients = json_at(daemon_report(daemon, "clients"), "clients");
    bool listed = false;
    for (size_t i = 0; i < json_array_size(clients); i++)
        listed |= json_number_at(json_array_get(clients, i), "pid") == (uint64_t)pid;
    cleanup_to(mark);
    return listed;
}

/* A daemon lists a client until it has let go of all its memory. */
static bool is_forgotten(struct havoc *havoc, const struct wound *wound, const struct life *life)
{
    if (havoc->wounds[DAEMON][life->node].fault)
        return false;
    uint64_t waited = ms_since(MAX(wound->fault->began, havoc->unwell_at[life->node]));
    if (!lists_client(havoc->cluster->nodes[life->node].daemon, life->pid))
        return true;
    if (wound->fault->kind == FAULT_CLIENT_KILLED && waited > DEAD_CLIENT_MS + SLACK_MS)
        fail_because("node %u still holds worker %u, %lu ms after its death", life->node, life->number,
                     waited);
    return false;
}

static bool heal_client(struct havoc *havoc, const struct wound *wound, unsigned seat)
{
    struct cluster *cluster = havoc->cluster;
    if (wound->fault->kind == FAULT_CLIENT_FROZEN) {
        process_signal(cluster->workers[seat]->process, SIGCONT);
        return true;
    }
    if (!cluster_reap(cluster, seat) || !is_forgotten(havoc, wound, cluster_life(cluster, seat)))
        return false;
    cluster_fill_seat(cluster, seat);
    return true;
}

static bool heal_daemon(struct daemon *daemon, const struct fault *fault)
{
    if (fault->kind == FAULT_DAEMON_FROZEN) {
        process_signal(daemon->process, SIGCONT);
        return true;
    }
    if (!process_has_ended(daemon->process))
        return false;
    if (daemon->process->status != (fault->kind == FAULT_DAEMON_KILLED ? 128 + SIGKILL : 0))
        fail_because("node %u's daemon has ended with status %d", fault->node, daemon->process->status);
    uint64_t mark = cleanup_mark();
    daemon_start_again(daemon);
    cleanup_to(mark);
    return true;
}

static bool heal(struct havoc *havoc, enum victim victim, unsigned place)
{
    const struct wound *wound = &havoc->wounds[victim][place];
    const struct node *node = &havoc->cluster->nodes[wound->fault->node];
    switch (victim) {
    case DAEMON:
        return heal_daemon(node->daemon, wound->fault);
    case CLIENT:
        return heal_client(havoc, wound, place);
    case AGENT:
        pidfd_send_signal(wound->agent, SIGCONT, NULL, 0);
        close(wound->agent);
        return true;
    default:
        relay_cut_every(node->relay, 0);
        /* A link that comes back may have lost its connections. */
        if (wound->fault->kind == FAULT_LINKS_STALLED && one_in(&havoc->cluster->random, 3))
            relay_cut(node->relay);
        relay_stall(node->relay, false);
        return true;
    }
}

static bool tend_wound(struct havoc *havoc, enum victim victim, unsigned place)
{
    struct wound *wound = &havoc->wounds[victim][place];
    if (!wound->fault)
        return false;
    if (ms_since(wound->fault->began) > HANG_MS)
        fail_because("on node %u, this hangs: %s", wound->fault->node, fault_names[wound->fault->kind]);
    if (clock_now() >= wound->heal_at) {
        if (heal(havoc, victim, place)) {
            wound->fault->ended = clock_now();
            if (wound->fault->kind == FAULT_DAEMON_KILLED) {
                havoc->crashes[place] = wound->fault;
                havoc->died_by[place] = wound->fault->ended;
            }
            wound->fault = NULL;
        } else {
            wound->heal_at = clock_now() + 100 * MILLISECOND;
        }
    }
    if (victim == DAEMON || victim == AGENT)
        havoc->unwell_at[place] = clock_now();
    return wound->fault != NULL;
}

/* A crash lasts until the same handles work again for all the node's clients. */
static bool tend_crash(struct havoc *havoc, unsigned node)
{
    struct fault *crash = havoc->crashes[node];
    for (unsigned seat = 0; crash && seat < SEATS; seat++) {
        const struct life *life = cluster_life(havoc->cluster, seat);
        if (life->node != node || !life->ready || life->gone || life->served_at > havoc->died_by[node])
            continue;
        if (ms_since(crash->began) > HANG_MS)
            fail_because("worker %u has not got over the crash of node %u", life->number, node);
        crash->ended = clock_now();
        return true;
    }
    havoc->crashes[node] = NULL;
    return false;
}

unsigned havoc_tend(struct havoc *havoc)
{
    unsigned lasting = 0;
    for (unsigned node = 0; node < NODES; node++) {
        struct process *process = havoc->cluster->nodes[node].daemon->process;
        if (!havoc->wounds[DAEMON][node].fault && process_has_ended(process))
            fail_because("node %u's daemon has died by itself, with status %d", node, process->status);
        lasting += tend_crash(havoc, node);
    }
    for (unsigned victim = 0; victim < VICTIMS; victim++)
        for (unsigned place = 0; place < SEATS; place++)
            lasting += tend_wound(havoc, victim, place);
    return lasting;
}
