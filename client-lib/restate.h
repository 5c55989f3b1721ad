#pragma once

#include <gpurdma.h>

/* Tells a daemon that has just sent its Welcome all that its predecessor knew, and brings the link up. Called
 * by the control thread while no operation runs. */
int restate(gpurdma_client *client);
