/* What the library can tell about a request at its call. The daemon checks again. All set the last error. */
#pragma once

#include "client-lib/region.h"

/* `role` names the region in the message: "source", "destination". */
int check_access(const gpurdma_region *region, unsigned access, const char *role);
int check_range(const gpurdma_region *region, uint64_t offset, uint64_t size, const char *role);
/* That two regions, which may be NULL, can be the sides of a copy. */
int check_sides(const gpurdma_region *dst, const gpurdma_region *src);
