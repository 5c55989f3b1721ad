/* Reads and writes are copies. A write's remote data is a notice, a message that the copy carries. */
#pragma once

#include "client-lib/libfabric/endpoint.h"

extern struct fi_ops_rma rma_ops;

/* Without the lock. Every form of call comes down to this. */
ssize_t rma_start(struct endpoint *endpoint, enum direction direction, const struct fi_msg_rma *message,
                  uint64_t flags);
/* Begins to report peers' notices. */
int notices_serve(struct endpoint *endpoint);
