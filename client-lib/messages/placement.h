/* The sender's side of a planned copy: it attaches the receiver's token and puts the bytes there. */
#pragma once

#include "client-lib/messages/departure.h"

bool placement_is_sound(const struct accept_record *record, uint32_t bytes);
/* Sets departure->placement. One of departure.h's three endings follows, perhaps within this call. */
void placement_begin(struct departure *departure, const struct accept_record *record);
void placement_stop(struct placement *placement);
