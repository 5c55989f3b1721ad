#pragma once

#include <gpurdma.h>

/* With the client's mutex: tells a new daemon of every port. */
int ports_restate(gpurdma_client *client);
