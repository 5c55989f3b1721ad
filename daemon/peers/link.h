/* A link is all that this daemon shares with one peer: a control connection over TLS, and lanes.
 *
 * A session lasts for as long as both sides remember each other. It survives the loss of any connection, the
 * control connection included, and ends when the peer is lost, restarts, or has itself given the session up.
 */
#pragma once

#include "daemon/peers/ticket.h"
#include "daemon/rails/choice.h"
#include "daemon/rails/nics.h"
#include "daemon/remote/lane.h"
#include "daemon/remote/ledger.h"

enum link_state {
    LINK_DOWN,       /* no session, and nobody is trying */
    LINK_CONNECTING, /* no session yet; also while waiting for a peer that restarts */
    LINK_UP,         /* a session */
};

struct link_rail {
    bool paired;
    uint8_t remote_rail; /* counted within its channel */
    struct pace pace;
    struct lane lanes[PRIORITY_COUNT];
};

struct link {
    struct node *node;
    struct list in_node;
    struct node_id id;
    char address[ADDRESS_MAX];

    enum link_state state;
    struct failure failure; /* the latest */
    uint64_t session;       /* random, the same on both sides; 0 unless LINK_UP */
    bool dialer;            /* we dialled the connection that began the session, so we dial the lanes */
    bool probing;           /* the rails are not paired yet, so work waits */
    bool fenced;            /* the peer owes a Drained, and gets no data connection until then */
    uint64_t restart_until; /* the peer has said that it stops, and to wait until then for its successor */

    struct link_rail *rails; /* one for each of node->nics */
    uint32_t peer_drained;   /* a bit for each of its RDMA rails, and from RAILS_MAX on for its TCP rails */
    unsigned default_interface; /* the rail whose address the default route has, or 0 */
    bool keeps_to_interfaces;   /* an operator has named them, so the default route is a last resort... */
    bool awaits_interfaces;     /* ...and none while they are first being paired */
    struct traffic traffic;

    struct ledger ledger;
    struct link_control *control; /* daemon/peers' own */
    struct pairing *pairing;      /* the verbs channel's own */
};

/* On the control thread, before the engine starts and after it has stopped. Opening sets the node's identity
 * and, with --listen, reads the key and listens. */
int peers_open(struct node *node, struct failure *failure);
void peers_close(struct node *node);

/* For a reload. Reading needs no lock, and gives NULL to a daemon that has no peers. */
int peers_read_keys(struct node *node, const char *path, struct keyring **ring, struct failure *failure);
void peers_take_keys(struct node *node, const struct keyring *ring);

/* Finds or makes the link, without connecting. Returns NULL when there are too many. Links that are down, and
 * whose ledger is unused, may be freed whenever the lock is dropped or another link is made. */
struct link *link_get(struct node *node, const struct node_id *id, const char *address);
/* Why link_get has just returned NULL. */
enum cause link_refusal(const struct node *node);
/* link_get for a node that the client with this id names, and which may not exist. */
enum cause link_get_for_client(struct node *node, uint64_t client, const struct node_id *id,
                               const char *address, struct link **link);
/* On any thread: if the link is down, dial. That ends in ledger_connected or in ledger_end. */
void link_connect(struct link *link);
/* For a link of this daemon's predecessor, which took with it any news that the peer restarts too. */
void link_allow_for_restart(struct link *link);
/* On any thread. Without a control connection the message is dropped; see ledger_connected. */
void link_send(struct link *link, const Peer__Message *message);
/* On any thread: a lane has lost its connection, or may have one again since the link is no longer fenced. */
void link_lane_down(struct lane *lane);
/* Breaks every lane. */
void link_break_lanes(struct link *link, const char *why);
void link_break_plain_lanes(struct link *link);
/* A message that is answered at once has been sent, so silence means that the control connection is dead. */
void link_expect_answer(struct link *link);

static inline void lane_count(const struct lane *lane, uint64_t sent, uint64_t received)
{
    struct traffic *of_rail = &lane->link->node->nics->at[lane->rail].traffic,
                   *of_peer = &lane->link->traffic;
    of_rail->sent += sent;
    of_rail->received += received;
    of_peer->sent += sent;
    of_peer->received += received;
}

/* Dials HOST:PORT afresh and times a round trip. done is called once, on the control thread, never from
 * within; channels is what the two daemons have in common. It leaves any link to that peer undisturbed. */
struct ping {
    void (*done)(struct ping *ping);
    struct failure failure;
    struct node_id node;
    uint64_t round_trip;
    unsigned channels;
    struct task task; /* daemon/peers' own */
};

void peers_ping(struct node *node, const char *address, struct ping *ping);
