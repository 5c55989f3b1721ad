/* What the files of daemon/peers share. Unless a comment says otherwise: on the control thread, with the
 * lock.
 *
 * Only the control thread takes a link down, and a link that is down holds nothing of libevent's. So a link
 * that has a dial, a line or an alarm cannot be freed under that thread while it is without the lock. */
#pragma once

#include "daemon/peers/dial.h"
#include "proto/hash.h"

/* Liveness is counted in ticks rather than read from the clock. A daemon that was frozen has missed them, and
 * so reads what has arrived before it blames a peer. */
#define TICKS_PER_TIMEOUT 10
#define SILENT_TICKS_MAX 8

struct peers {
    struct cluster_keys keys;
    struct listener *listener; /* NULL without --listen */
    uint64_t incarnation, hello_serial;
    struct link_control *by_id, *by_session;
    struct event *ticker;        /* runs while any link is not down */
    struct link_control *to_ask; /* whether they are there, once the tick has dropped the lock */
    struct list pings;
};

/* For how long work of one priority has had no way. */
struct outage {
    uint32_t generation;
    unsigned ticks;
};

struct link_control {
    struct link link;
    UT_hash_handle in_ids, in_sessions;
    struct task tend; /* how other threads get the control thread's attention */
    uint64_t down_since;
    uint64_t named_by; /* the client that asked for it, until it is up */

    /* Getting a control connection. */
    struct dial *dial;
    struct event *redial;
    uint64_t redial_delay;
    uint64_t refused_since; /* the first of an unbroken run of definite failures, or 0 */
    struct failure dial_failure;
    struct list claims; /* claims.c's own */
    unsigned claim_count;
    uint64_t peer_incarnation, peer_serial; /* of the latest Hello that gave us a line */

    struct line *line;
    struct buffer outbox;
    bool outbox_failed;
    bool heard;
    unsigned silent_ticks;
    bool asked; /* and nothing has come since */
    unsigned unanswered_ticks;
    struct link_control *next_to_ask;

    /* The session. */
    uint8_t key[KEY_BYTES];
    unsigned version;
    bool confirmed; /* the peer is known to have it too */
    uint64_t ticket_serial;
    union endpoint endpoint; /* where the dialer reached the advertised address */
    struct tcp_pairing *tcp; /* lanes.c's own */
    unsigned age_ticks;
    uint64_t breaks; /* counts link_break_lanes */
    struct outage outages[PRIORITY_COUNT];
};

static inline uint64_t peers_patience(const struct node *node)
{
    return node->options.peer_timeout / TICKS_PER_TIMEOUT * SILENT_TICKS_MAX;
}

static inline bool session_is(const struct link *link, uint64_t session)
{
    return link->state == LINK_UP && link->session == session;
}

/* hello.c; only hello_init needs the lock. */
void hello_init(struct node *node, Peer__Hello *hello);
int hello_send(struct line *line, Peer__Hello *hello);
/* NULL unless the message is a well-formed Hello. */
const Peer__Hello *hello_of(const Peer__Message *message);
bool is_node(const ProtobufCBinaryData *bytes, const struct node_id *id);

/* link.c */
void link_free(struct link *link);
/* Hands the line what link_send has queued. */
void link_flush(struct link *link);

/* connect.c: keeps a link that is not down supplied with a control connection. */
void connect_tend(struct link *link);
void connect_stop(struct link *link);
/* The link can do without its dial: a line has come. */
void connect_succeeded(struct link *link);
/* Whether to take a peer's dial, and if so for which link. */
Peer__Verdict connect_judge(struct node *node, const Peer__Hello *hello, struct link **link);
/* The node has said where it listens, and a link without a session dials that from now on. */
void connect_redirect(struct link *link, const Peer__Hello *hello);
/* The control connection has broken. */
void connect_again(struct link *link, const char *why);
/* Ends the session or the attempt at one, and takes the link down; or waits on, if the peer restarts. */
void connect_lose(struct link *link, const struct failure *failure);
bool link_awaits_restart(const struct link *link);

/* claims.c. Adding is for any thread, and so is dropping while the link is down. */
void claims_add(struct link *link, const char *address);
void claims_tend(struct link *link);
/* Whether the node may yet answer at one of them. */
bool claims_are_open(const struct link *link);
void claims_stop(struct link *link);
void claims_drop(struct link *link);

/* session.c */
/* Makes the line the link's control connection. It resumes the link's session or else begins the line's own.
 */
void session_take_line(struct link *link, struct line *line, const Peer__Hello *hello, bool resume,
                       bool dialer);
/* A peer whose key has been dropped has to show another, and keeps its session if it can. */
void session_check_key(struct link *link);
void session_drop_line(struct link *link);
/* Ends the session if there is one, leaves the link in the given state, and tells the ledger. */
void session_end(struct link *link, enum link_state state, enum cause cause);
struct link *session_find(struct node *node, uint64_t session);

/* lanes.c: pairs the TCP rails, and dials their lanes. */
int lanes_open(struct link *link, const Peer__Hello *hello, bool dialer);
void lanes_close(struct link *link);
void lanes_tend(struct link *link);
/* On either side, with the acceptor's answer. Takes fd. */
int lanes_adopt(struct lane *lane, int fd, const struct ticket *answer);
/* The peer's interfaces that have been reached in this session. */
void lanes_list_reached(const struct link *link, struct endpoints *endpoints);

/* ticker.c */
int ticker_open(struct node *node);
void ticker_start(struct node *node);

/* listener.c. Opening fills in the port, if that is 0. */
int listener_open(struct node *node, struct address *address, struct failure *failure);
/* Sees to it that connections to the endpoint are accepted. */
int listener_cover(struct node *node, const union endpoint *endpoint);
void listener_close(struct node *node);

/* ping.c */
void pings_close(struct node *node);
