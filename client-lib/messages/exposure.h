/* The receiver's side of a planned copy: a token for the receive's buffers alone, revoked before it ends. */
#pragma once

#include "client-lib/messages/incoming.h"

/* Unless it returns NULL, the message is accepted later, or the exposure ends and has set the obstacle. */
struct exposure *exposure_begin(struct incoming *incoming);
/* Later it calls incoming_unexposed. Repeats are harmless. */
void exposure_end(struct exposure *exposure);
