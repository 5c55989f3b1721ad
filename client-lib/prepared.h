/* A client's prepared copies. */
#pragma once

#include "client-lib/region.h"

/* With the mutex: those that use the region cannot be replayed any more. */
void prepared_drop_region(gpurdma_region *region);
void prepared_free_all(gpurdma_client *client);
