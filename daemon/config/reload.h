#pragma once

#include <jansson.h>

#include "daemon/node.h"

/* On the control thread, without the lock. Takes all of the new settings or none, and logs which. The report,
 * if wanted, has the lists "changed" and "needs_restart". */
int settings_reload(struct node *node, json_t **report, struct failure *failure);
