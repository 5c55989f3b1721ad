#pragma once

#include <gpurdma.h>

/* With the mutex. Hands the daemon the queues' descriptors. */
int queues_restate(gpurdma_client *client);
