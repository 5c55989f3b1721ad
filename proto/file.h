/* Which descriptors can stand for a region, as both the library and the daemon judge it. */
#pragma once

#include <sys/types.h>

#include "proto/basics.h"
#include "proto/cause.h"

struct file_facts {
    int flags; /* of the open file description */
    unsigned access;
    mode_t mode;
    uint64_t size;
    uint64_t device, inode; /* equal for all descriptors of one file or block device */
};

/* Blocks for as long as the file system does. */
int file_examine(int fd, struct file_facts *facts, struct failure *failure);
