/* A client's connection. It is read and written on the control thread, without the lock. */
#pragma once

#include "daemon/control/client.h"

/* On the control thread, without the lock. Takes fd, and makes a client for it. */
void socket_serve(struct node *node, int fd, struct listening *arrived_on);

/* On any thread; all do nothing once the socket is closed. */
void socket_send(struct client *client, const Ctl__Reply *reply, const int *fds, size_t fd_count);
/* Readable once the client's process has ended; -1 if there is none. */
int socket_pidfd(const struct client *client);
/* A reason not to read calls may have gone. */
void socket_resume(struct client *client);
/* Sends what the socket will take at once, and closes it. Returns false, having done nothing, if there is no
 * memory for the last words. */
bool socket_hang_up(struct client *client, const Ctl__Reply *last_words);
