#pragma once

#include "daemon/peers/keys.h"

struct lane;
struct link;
struct node;

/* Binds a data connection to a session. The dialer sends one, and the acceptor answers with its own. It fits
 * rdma_cm's private data. */
struct ticket {
    uint64_t session;
    uint64_t serial; /* rises, so that a ticket cannot be replayed; an answer repeats it */
    uint8_t version, channel, priority, dialer_rail, acceptor_rail, is_answer;
    uint8_t encrypted; /* if either side wants it */
    uint8_t reserved;
    uint8_t mac[16];
};

/* Fills in session, version and mac, and for a ticket that is no answer the serial. */
void ticket_sign(struct lane *lane, struct ticket *ticket);
/* Returns the lane that a dialer's ticket asks for, or NULL if it is forged, replayed, out of range, of no
 * session, or its link is fenced. */
struct lane *ticket_admit(struct node *node, const struct ticket *ticket);
bool ticket_answers(struct link *link, const struct ticket *answer, const struct ticket *sent);
/* The key for what one side sends on the connection that the answer has opened. */
bool ticket_key(const struct link *link, const struct ticket *answer, bool of_dialer, uint8_t key[KEY_BYTES]);
