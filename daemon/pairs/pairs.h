/* Endpoints' transport, as the rest of the daemon sees it. See docs/pairs.md. */
#pragma once

#include "daemon/node.h"
#include "proto/wire.h"

struct call;
struct client;
struct lane;
struct link;

/* After peers_open, and before peers_close. */
int pairs_open(struct node *node, struct failure *failure);
void pairs_close(struct node *node);

void call_open_port(const struct call *call);
/* What the client has flushed is still sent, unless the daemon is stopping. */
void pairs_close_client(struct client *client);

/* A FRAME_PAIRS. Returns false if the peer broke the protocol. */
bool pairs_receive(struct lane *lane, const struct frame *frame);
/* As ledger_end. */
void pairs_link_ended(struct link *link, enum cause cause);
