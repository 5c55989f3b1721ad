/* The client's open leases. */
#pragma once

#include <gpurdma.h>

/* With the mutex. */
int leases_restate(gpurdma_client *client);
void leases_free(gpurdma_client *client);
