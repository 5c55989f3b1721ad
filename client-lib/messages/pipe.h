/* The stream of bytes between two endpoints. */
#pragma once

#include "client-lib/messages/endpoint.h"

/* Makes room for what the peer may send. False without memory. */
bool pipe_prepare(struct peer *peer);
/* False if the peer has gone beyond its credit. */
bool pipe_take(struct peer *peer, const void *bytes, uint32_t count);
/* For a new pair, whose credit is for the whole ring. */
void pipe_drop_unread(struct peer *peer);
void pipe_free(struct pipe *pipe);
/* Without the lock. */
void pipe_shuttles_free(gpurdma_endpoint *endpoint);
