#pragma once

#include "daemon/memory/grant.h"
#include "proto/layout/layout.h"

/* For an extent that fits its region. Only lists pass bounds: other layouts can have any number of pieces. */
enum cause bounds_check(struct bounds bounds, struct extent extent, uint64_t size);
