/* uthash, which must be included through this file: by itself it ends the process when memory runs out. Here
 * an addition fails instead, and leaves the entry's handle with a NULL tbl. */
#pragma once

#define HASH_NONFATAL_OOM 1
#include <uthash.h>
