/* Closing a client's descriptor can take as long as the client likes: a FUSE file asks its server, a TCP
 * socket may linger, and a Unix socket may have one of those among its unread bytes. */
#pragma once

#include "daemon/control/client.h"

/* Memory, a GPU handle or an eventfd, which may be closed anywhere. */
bool descriptor_is_plain(int fd);

/* Closes them, all but -1: plain ones at once, and others on a thread of the client's. Until then its calls
 * are not read, and it counts among its tenant's connections. client is NULL for one that was turned away. */
void dispose_of(struct node *node, struct client *client, const int *fds, size_t count);
/* For a client's stream socket. */
void dispose_of_connection(struct node *node, struct client *client, int fd);
/* Disposes of the descriptors that were not taken, which leaves message_free nothing to close. */
void dispose_of_rest(struct client *client, struct message *message);
