/* That a copy does not write what it reads, whichever regions or tokens name the bytes. Both set the last
 * error. */
#pragma once

#include "client-lib/side.h"

/* The ranges must be within their regions. */
int check_ranges_apart(const gpurdma_region *dst, uint64_t to, const gpurdma_region *src, uint64_t from,
                       uint64_t size);
/* For encoded sides. */
int check_sides_apart(const struct side *dst, const struct side *src);
