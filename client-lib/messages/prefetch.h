/* A small send of GPU memory is read into a host copy while it waits in its queue, and then goes whole. */
#pragma once

#include "client-lib/messages/send.h"

/* False without memory. */
bool prefetch_begin(struct send *send);
/* Returns true if the GPU has let go of the buffers. Otherwise the send ends once it has. */
bool prefetch_abandon(struct send *send, enum cause cause);
