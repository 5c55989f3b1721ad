/* Pairing a link's rails one to one, and keeping their lanes connected. */
#pragma once

#include "daemon/channels/verbs/verbs.h"

/* Something has changed about the link's lanes. */
void pairing_review_soon(struct link *link);
/* Pairs the lane's rail as a dialer's ticket asks, in place of any pair that stands in the way. */
bool pairing_admit(struct lane *lane, unsigned remote_rail);
/* The admitted connection cannot be made here. Unless another lane is up, no work is to wait for the rail. */
void pairing_withdraw(struct lane *lane);
/* The peer is there but has refused the lane's connection, as it does until it knows of the session. */
void pairing_refused(struct lane *lane);
/* A port has come up or changed its addresses. */
void pairings_probe_again(struct node *node);
