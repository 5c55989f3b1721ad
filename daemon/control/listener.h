/* The Unix sockets on which clients arrive. All of this is for the control thread, with or without the lock.
 */
#pragma once

#include <sys/un.h>

#include "daemon/node.h"

struct socket_spec {
    const char *name, *path;
    const char *group; /* a name or a number; NULL for the daemon's own */
    unsigned mode;     /* 0 follows the umask */
    bool admin;
};

/* It lasts as long as the daemon, so clients may point to it after it is closed. */
struct listening {
    struct list in_control;
    struct node *node;
    char name[64], path[sizeof(((struct sockaddr_un *)0)->sun_path)];
    bool admin;
    void *owner; /* for whoever opened it */

    bool inherited;    /* the supervisor made it, and its mode and group are the supervisor's business */
    gid_t first_group; /* what it was made with, and returns to when the settings name no other */
    unsigned first_mode;
    int fd, lock_file;
    struct event *accepting, *retrying; /* NULL while it is closed */
};

/* Takes over the socket that the supervisor passed for this path, or else makes one. Nobody is accepted
 * before the event loop's next turn, so a reload may open it to prepare and close it to abandon. */
int listening_open(struct node *node, const struct socket_spec *spec, struct listening **listening,
                   struct failure *failure);
int listening_set_access(struct listening *listening, const char *group, unsigned mode,
                         struct failure *failure);
/* Its clients stay. Closing twice is harmless. */
void listening_close(struct listening *listening);
/* Warns of the sockets that the supervisor passed and nobody has opened. */
void listening_report_unused(struct node *node);
