/* Which way a message goes. The two sides need not agree on any of these. */
#pragma once

#include "proto/basics.h"

#define WHOLE_MAX (8 * KIB) /* in one record */
#define FRAGMENT_BYTES (16 * KIB)
#define FAR_FRAGMENT_BYTES (63 * KIB) /* between nodes, where each costs the daemons a system call */

/* Up to these, a message does not wait for its receive. */
#define PUSH_MAX (256 * KIB)

/* From these on, an accepted message is a planned copy. Host memory on one node never is. */
#define GPU_COPY_MIN (PUSH_MAX + 1)
#define HOST_COPY_MIN MIB
