/* Names: how programs find each other's tokens and endpoints. gpurdma.h includes this file.
 *
 * A name lives in its publisher's daemon, belongs to the publisher's user and namespace, and vanishes with
 * its client. Others ask for it as "HOST:PORT/name", or on the same node as "name". It is UTF-8 text without
 * control characters, and has no colon before its first slash. */
#ifndef GPURDMA_H
#include "gpurdma.h"
#endif

#ifndef GPURDMA_NAMES_H
#define GPURDMA_NAMES_H

#define GPURDMA_NAME_MAX 256         /* with its NUL */
#define GPURDMA_NODE_ADDRESS_MAX 264 /* likewise */

/* Both fail with -EEXIST if the name is taken. Revoking the token or closing the endpoint leaves the name. */
int gpurdma_publish_token(gpurdma_client *client, const char *name, const char *token);
int gpurdma_publish_endpoint(gpurdma_endpoint *endpoint, const char *name);
int gpurdma_unpublish(gpurdma_client *client, const char *name);

/* Both wait for the name to appear: 0 asks once, -1 has no limit. Then they fail with -ENOENT, or with
 * -EHOSTUNREACH if the daemon at HOST:PORT is still not there. */
int gpurdma_lookup_token(gpurdma_client *client, const char *name, int timeout_ms,
                         char token[GPURDMA_TOKEN_MAX]);
int gpurdma_lookup_endpoint(gpurdma_client *client, const char *name, int timeout_ms,
                            struct gpurdma_address *address);

/* The HOST:PORT at which other nodes reach this client's daemon; empty if it serves its own node only. */
int gpurdma_node_address(gpurdma_client *client, char address[GPURDMA_NODE_ADDRESS_MAX]);

#endif
