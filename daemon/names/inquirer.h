/* Peers' lookups of this node's names. */
#pragma once

#include "daemon/names/names.h"

/* Returns false if the peer broke the protocol. */
bool inquirer_ask(struct link *link, const Peer__Lookup *lookup);
void inquirer_withdraw(struct link *link, uint64_t serial);
void inquirers_drop(struct link *link);
