/* The file channel. Its threads read and write, so that the engine never waits for a disk.
 *
 * file_channel takes OP_COPY between a region with the file way and a shared one, with any extent on either
 * side, and OP_SYNC. */
#pragma once

#include "daemon/channels/channel.h"

int files_open(struct node *node);
/* Without the lock, once the engine has stopped. */
void files_close(struct node *node);

/* On a worker, without the lock. Makes the region, whose size is set, stand for the file from offset on, and
 * sets its way and access. Takes the untrusted fd, also on failure. */
int file_attach(struct region *region, int fd, uint64_t offset, struct failure *failure);
void file_detach(struct region *region);
