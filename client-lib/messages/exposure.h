/* The receiver's side of a planned copy: a token for the receive's buffers alone, revoked before it ends. */
#pragma once

#include "client-lib/messages/incoming.h"

/* Unless it returns NULL, incoming_accept is called later, if the sender still waits by then. */
struct exposure *exposure_begin(struct incoming *incoming);
/* Later it clears incoming->exposure, and calls incoming_settle. Repeats are harmless. */
void exposure_end(struct exposure *exposure);
