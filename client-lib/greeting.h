/* The start of a connection. Both functions are called without the mutex, and set the last error. */
#pragma once

#include "client-lib/calls.h"

/* Connects and sends the Hello; the caller pumps the connection until `hello` has ended. */
int greeting_send(gpurdma_client *client, bool restating, struct call *hello);
/* Takes the doorbell, the lifelines and the daemon's wishes from the Welcome, and frees the reply. */
int greeting_accept(gpurdma_client *client, struct call *hello);
