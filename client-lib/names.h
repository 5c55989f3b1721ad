#pragma once

#include <gpurdma.h>

/* With the mutex. */
int names_restate(gpurdma_client *client);
void names_free(gpurdma_client *client);

int names_publish_address(gpurdma_client *client, const char *name, const struct gpurdma_address *address);
/* The port of gpurdma_node_address; 0 if the daemon serves its own node only. */
unsigned names_node_port(gpurdma_client *client);
