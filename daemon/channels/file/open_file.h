/* What the parts of the file channel share. Nothing here needs the node's lock. */
#pragma once

#include "daemon/channels/file/file.h"

struct file {
    struct backlog *backlog;
    int fd;
    int direct_fd; /* -1 without direct I/O */
    /* The client can change the flags of fd's open file description, as the daemon could not open its own. */
    bool borrowed;
    bool lends;         /* see loan.h */
    uint32_t alignment; /* of the offsets, addresses and lengths of direct I/O */
    uint64_t offset;    /* of the region */
    char *name;

    pthread_mutex_t sync_lock;
    int sync_error;

    /* Atomic. */
    bool direct_refused;
    int logged_error;
};

/* One client's ops that wait for a thread. Each of its files holds a reference. */
struct backlog *backlog_join(struct files *files, const struct client *client, enum cause *cause);
void backlog_leave(struct files *files, struct backlog *backlog);

static inline struct file *file_of(const struct op *op)
{
    return op->dst.region->file ? op->dst.region->file : op->src.region->file;
}

struct file_result {
    enum cause cause;
    uint64_t bytes, direct_bytes;
};

/* Blocks for as long as the file does. */
struct file_result file_perform(struct op *op);
