/* Tells the daemon of own regions, which have their handles. Call in an operation, or while restating. */
#pragma once

#include "client-lib/region.h"

/* Registers as many of the first *count regions as fit in one call, all or none, and sets *count to how many
 * it tried. A failure sets *cause as well as the last error. */
int announce_some(gpurdma_client *client, gpurdma_region *const *regions, size_t *count, enum cause *cause);
/* Registers all, or none. */
int announce_all(gpurdma_client *client, gpurdma_region *const *regions, size_t count);
