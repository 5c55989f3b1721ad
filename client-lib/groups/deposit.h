/* Descriptors pass from one client to others of the same tenant through their daemon, since ranks may be in
 * containers that share nothing else. A deposit does not outlive the daemon. */
#pragma once

#include "client-lib/groups/format.h"

/* These two wait for the daemon. The caller keeps its descriptors, and closes those that it fetched. */
int deposit_make(gpurdma_client *client, const struct secret *secret, const int *fds, size_t count);
/* -ENOENT unless this tenant has such a deposit. */
int deposit_fetch(gpurdma_client *client, const struct secret *secret, int *fds, size_t count);
/* Never waits. */
void deposit_withdraw(gpurdma_client *client, const struct secret *secret);
