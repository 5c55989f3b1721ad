/* Copies that carry a message. The program's request is a local one: first the copy, then the send. */
#pragma once

#include "client-lib/submit.h"

/* Without the lock. As submit_together, for copies of which some have a message. */
int carried_submit(gpurdma_client *client, const struct submission *submissions, size_t count,
                   gpurdma_request *ids);
/* For a closing endpoint. */
void carriers_cancel(gpurdma_endpoint *endpoint);
