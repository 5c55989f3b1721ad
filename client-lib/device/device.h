/* Sets of device queues, as the rest of the library sees them. */
#pragma once

#include <gpurdma.h>

#include "proto/basics.h"
#include "proto/cause.h"

/* For the control thread. Once the regions are registered, without the mutex: tells the sets' shapes. */
int devices_restate(gpurdma_client *client);
/* With the mutex, once the attachments are told: has the daemon drain the queues. */
int devices_resume(gpurdma_client *client);

/* With the mutex, while no daemon drains them: stops every queue, and so releases the kernels that wait. */
void devices_fail(gpurdma_client *client, enum cause cause);
/* With the mutex. */
void devices_drop_region(gpurdma_region *region);
/* Without the mutex, for a client that is being closed: has the daemon leave the queues, and stops them. */
void devices_stop(gpurdma_client *client);
/* Of a client that is being closed, before its regions go. */
void devices_free(gpurdma_client *client, bool forked);
