/* Untagged and tagged messages. */
#pragma once

#include "client-lib/libfabric/endpoint.h"

extern struct fi_ops_msg untagged_ops;
extern struct fi_ops_tagged tagged_ops;

/* Without the lock. Every form of call comes down to these. */
ssize_t message_send(struct endpoint *endpoint, enum topic topic, const struct fi_msg_tagged *message,
                     uint64_t flags);
ssize_t message_receive(struct endpoint *endpoint, enum topic topic, const struct fi_msg_tagged *message,
                        uint64_t flags);

void receive_cancel(struct op *op);
/* Fills in the entry of a receive. */
void receive_describe(struct op *op, const struct gpurdma_completion *completion);

/* turns.c: a multi-receive buffer, or any untagged receive that is posted behind one. */
int turn_add(struct op *op, gpurdma_peer from, const struct fi_msg_tagged *message, bool multi);
void turn_cancel(struct op *op);
