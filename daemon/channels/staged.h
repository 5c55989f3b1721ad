/* The staged channel: a thread of the client's library copies between its own memory and its bounce slots,
 * and changes words of that memory (proto/bounce.h). */
#pragma once

#include "daemon/channels/channel.h"
#include "daemon/memory/staging.h"

struct staged {
    struct bounce *bounce; /* NULL until the client has given one */
    struct staging slots;
    uint32_t posted, done;
    struct list running, waiting; /* ops */
    struct task waking;
    enum cause abandoned; /* nobody does jobs any more */
};

void staged_init(struct client *client);
/* Takes fd. The slots are pinned later, when a region needs them. */
int staged_open(struct client *client, int fd, struct failure *failure);
/* Finishes the ops whose jobs are done. Returns whether there were any. */
bool staged_poll(struct client *client);
/* The client is dead, or is no longer waited for: its ops end with the cause, now and from now on. */
void staged_abandon(struct client *client, enum cause cause);
void staged_free(struct client *client);
