/* The waits of gpurdma_wait_signal. Under the progress lock. */
#pragma once

#include "client-lib/streams/state.h"

bool signal_waits_poll(struct streams *streams);
/* Ends those that use the object, or with NULL all. */
void signal_waits_cancel(struct streams *streams, const void *object, enum cause cause);
