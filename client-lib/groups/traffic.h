/* A lane's messages. The receiver of a large one tells its sender where it goes, and the sender puts it there
 * with a copy if both ends lie in regions: the scratch of every rank is shared once, for all collectives. */
#pragma once

#include "client-lib/groups/lane.h"

/* Begins a STEP_SEND or STEP_RECEIVE. Returns false if it has to be tried again. */
bool traffic_start(struct step *step);
/* Returns whether the step's requests have all ended. */
bool traffic_cancel(struct step *step);
/* Without the lock. */
void traffic_detach(gpurdma_group *group);
