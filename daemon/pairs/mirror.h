/* What the files of daemon/pairs share. A port is a client's endpoint, a mirror one of its pairs with another
 * node, and a trunk all the mirrors on one link. */
#pragma once

#include "daemon/pairs/pairs.h"
#include "daemon/peers/link.h"
#include "daemon/tenants/tenant.h"
#include "proto/hash.h"
#include "proto/pair.h"
#include "proto/pair_wire.h"

#define CLOSED_PORTS_KEPT 1024U
#define PORT_DESCRIPTORS 2
#define MIRROR_BYTES (2 * PAIR_RING_BYTES) /* against a tenant's quota */

#define ENDED_PAIRS_KEPT 1024U

/* For a peer that has missed the end, and with it the last acknowledgement. */
struct ended_pair {
    uint64_t nonce, their_nonce, arrived;
};

struct pairs {
    struct endpoint_address address; /* all but the endpoint's id */
    struct failure no_address;       /* why there can be no ports */
    struct port *by_id;
    struct list ports; /* lingering ones too */
    unsigned port_count;
    struct mirror *by_handle;
    struct endpoint_id closed[CLOSED_PORTS_KEPT];
    uint64_t closed_count;
    struct ended_pair ended[ENDED_PAIRS_KEPT];
    uint64_t ended_count;
    uint64_t frame[FRAME_LENGTH_MAX / sizeof(uint64_t)]; /* the one being filled */
};

struct port {
    struct node *node;
    struct client *client; /* NULL once it is closed, and lingers for its mirrors */
    struct endpoint_address address;
    UT_hash_handle hh;
    struct list in_pairs, in_client;
    struct port_words *words; /* the client can change all of it at any time */
    int memory;
    struct watch line;
    struct poller poller;
    struct timer linger;
    struct mirror *by_address, *by_slot;
    unsigned knocks;
    bool has_fresh;
    uint64_t fresh[PORT_SLOTS / 64]; /* slots that were attended to, and have no mirror */
};

struct mirror {
    struct port *port;
    struct trunk *trunk;
    struct pair_words *words;
    uint32_t slot;
    struct endpoint_address address;
    uint64_t nonce, their_nonce;
    uint64_t handle, their_handle; /* theirs is 0 until they have answered in this session */
    UT_hash_handle in_addresses, in_slots, in_handles;
    struct list in_trunk, in_due, in_owing;
    bool must_open, must_tell;
    bool unwanted; /* the other endpoint has closed, so nothing more is sent */

    /* Outwards: delivered <= sent <= written <= their_consumed + PAIR_RING_BYTES. */
    uint64_t delivered, sent, written, their_consumed;
    uint64_t urged, urge_told;
    /* Inwards. */
    uint64_t arrived, consumed;
};

struct trunk {
    struct link *link;
    struct list mirrors;
    struct list due;   /* mirrors with something to send */
    struct list owing; /* mirrors whose arrivals the peer has not been told of */
    struct lane *lane; /* NULL while nothing can be sent */
    uint64_t breaks;
    uint64_t in_flight; /* bytes sent and not known to be delivered */
    struct waiter changes;
    struct task flushing;
    struct timer acknowledging, retry, uncapping;
    uint64_t retry_delay;

    /* The shortest round trip, and the measurement under way. */
    uint64_t round_trip, timed_at, timed_position;
    struct mirror *timed;
};

/* port.c */
/* The open port with this address. Otherwise the cause, which is CAUSE_RETRY while it may yet be restated. */
enum cause port_find(struct node *node, const struct endpoint_address *address, struct port **port);
bool port_tell(struct port *port, const struct note *note, const int *fds, size_t fd_count);
void port_announce(struct port *port, uint32_t slot);
void port_free_if_done(struct port *port);
bool port_takes_bytes(const struct port *port);

/* introduce.c */
void introduce(struct port *asker, const struct endpoint_address *address);
/* Tells a port of another node that has knocked. */
void refuse_remote(struct port *refuser, const struct endpoint_address *address, enum cause cause);
void pass_refusal(struct port *refuser, const struct note *refusal);

/* mirror.c */
/* Acts on what the library has changed in a slot. */
void mirror_attend(void *owner, uint32_t slot);
/* After that, for the slots in which it has begun a pair. */
void mirrors_adopt(struct port *port);
/* Frees it, and tells its library. */
void mirror_end(struct mirror *mirror, enum cause cause);
/* The same, and tells the peer. */
void mirror_close(struct mirror *mirror, enum cause cause);
void mirror_free(struct mirror *mirror);
void mirror_interrupt(struct mirror *mirror, enum cause cause);

static inline uint8_t *mirror_ring(const struct mirror *mirror, unsigned ring)
{
    return (uint8_t *)mirror->words + PAIR_WORDS_BYTES + ring * PAIR_RING_BYTES;
}

/* trunk.c */
enum cause trunk_add(struct mirror *mirror);
void trunk_remove(struct mirror *mirror);
void trunk_schedule(struct mirror *mirror);
/* The peer is told of the mirror's arrivals with its next entry, or else soon. */
void trunk_owe(struct mirror *mirror);
void trunk_rewind(struct mirror *mirror);
/* If entries may have been lost, every mirror repeats what is not known to be delivered. */
void trunk_follow_link(struct trunk *trunk);
/* NULL while nothing can be sent. */
struct lane *trunk_choose_lane(struct link *link);

/* send.c */
void trunk_flush(struct task *task);
/* In a frame of its own. */
void send_entry(struct lane *lane, const struct pair_entry *entry, size_t size);
