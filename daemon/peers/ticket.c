/* Tickets, which bind data connections to a session. */
#include "daemon/peers/peers.h"

_Static_assert(sizeof(struct ticket) == 40, "a ticket has no padding");

static bool compute_mac(const struct link *link, const struct ticket *ticket, uint8_t mac[KEY_BYTES])
{
    return keys_mac(link->control->key, ticket, offsetof(struct ticket, mac), mac);
}

static bool is_genuine(const struct link *link, const struct ticket *ticket)
{
    uint8_t mac[KEY_BYTES];
    return session_is(link, ticket->session) && ticket->version == link->control->version &&
           compute_mac(link, ticket, mac) && CRYPTO_memcmp(mac, ticket->mac, sizeof(ticket->mac)) == 0;
}

void ticket_sign(struct lane *lane, struct ticket *ticket)
{
    struct link *link = lane->link;
    ticket->encrypted |= ticket->channel == CHANNEL_TCP && link->node->options.rails.tcp_encryption;
    ticket->session = link->session;
    ticket->version = link->control->version;
    if (!ticket->is_answer)
        ticket->serial = lane->ticket_serial = ++link->control->ticket_serial;
    /* If this fails, the peer refuses the ticket, and another is tried. */
    uint8_t mac[KEY_BYTES] = {0};
    compute_mac(link, ticket, mac);
    memcpy(ticket->mac, mac, sizeof(ticket->mac));
}

static struct lane *lane_asked_for(struct link *link, const struct ticket *ticket)
{
    if (ticket->priority >= PRIORITY_COUNT)
        return NULL;
    if (ticket->channel == CHANNEL_TCP && ticket->acceptor_rail <= interface_count(link->node) &&
        ticket->dialer_rail < TCP_RAILS_MAX)
        return &link->rails[default_route(link->node) + ticket->acceptor_rail].lanes[ticket->priority];
    if (ticket->channel == CHANNEL_VERBS && ticket->acceptor_rail < link->node->rail_count &&
        ticket->dialer_rail < RAILS_MAX)
        return &link->rails[ticket->acceptor_rail].lanes[ticket->priority];
    return NULL;
}

struct lane *ticket_admit(struct node *node, const struct ticket *ticket)
{
    struct link *link = session_find(node, ticket->session);
    /* The dialer admits none, or its own could be played back to it. */
    if (!link || link->dialer || ticket->is_answer || !is_genuine(link, ticket))
        return NULL;
    struct lane *lane = lane_asked_for(link, ticket);
    if (!lane || ticket->serial <= lane->ticket_serial)
        return NULL;
    /* One that a fence refuses is used up too. */
    lane->ticket_serial = ticket->serial;
    link->control->confirmed = true;
    return link->fenced ? NULL : lane;
}

bool ticket_answers(struct link *link, const struct ticket *answer, const struct ticket *sent)
{
    return answer->is_answer && answer->session == sent->session && answer->serial == sent->serial &&
           answer->channel == sent->channel && answer->priority == sent->priority &&
           answer->encrypted >= sent->encrypted && is_genuine(link, answer);
}

bool ticket_key(const struct link *link, const struct ticket *answer, bool of_dialer, uint8_t key[KEY_BYTES])
{
    /* Its size keeps it apart from what a ticket's mac covers. */
    struct {
        char label[24];
        uint64_t serial, of_dialer;
    } facts = {"gpurdma data key", answer->serial, of_dialer};
    return keys_mac(link->control->key, &facts, sizeof(facts), key);
}
