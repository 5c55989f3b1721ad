/* What becomes of requests while no daemon has them. Each function takes requests.lock itself. */
#pragma once

#include "client-lib/region.h"
#include "client-lib/requests.h"

/* The daemon is gone, and touches the rings no more. Parks its unfinished requests, or fails them. */
void outage_begin(struct requests *requests, bool crashed);
/* Ends the parked requests whose deadline has passed. */
void outage_expire(struct requests *requests);
/* Ends the parked requests that use a region. */
void outage_release(struct requests *requests, uint32_t handle);
/* Fails all parked requests, and refuses new ones. */
void outage_give_up(struct requests *requests);
/* With client.mutex. Submits the parked requests to the new daemon. */
void outage_end(struct requests *requests, const struct handles *handles);
