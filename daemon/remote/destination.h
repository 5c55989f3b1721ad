/* Destinations in FORWARD and RELAY frames: regions that the peer is to write, on whatever node they are. */
#pragma once

#include "daemon/base/buffer.h"
#include "daemon/engine/transfer.h"

/* Appends one for size bytes of a peer's region. Returns false when out of memory. */
bool destination_encode(struct buffer *out, const struct transfer *transfer, const struct handle *handle,
                        struct extent extent, uint64_t size);

/* Takes the next one from the bytes at *at, which lie in a blob, and fills in the order's options and its
 * dst, whose handle the caller unrefs. With CAUSE_INVALID the frame is malformed; after any other cause, *at
 * has moved on. */
enum cause destination_decode(struct link *asker, const uint8_t **at, const uint8_t *end,
                              struct order *order);

/* The client on whose account a peer's errands run, or NULL when out of memory. */
struct client *proxy_client(struct link *asker);
void proxy_end(struct link *asker);
