/* A region as the daemon reaches it: a client's memory, staging, or a peer's region as the peer described it.
 */
#pragma once

#include "daemon/memory/gate.h"
#include "daemon/node.h"
#include "daemon/rails/locality.h"
#include "proto/layout/layout.h"

struct key {
    uint64_t address; /* of the segment's first byte, as the NIC knows it */
    uint32_t lkey, rkey;
    struct ibv_mr *mr; /* NULL for a peer's */
};

/* A region's registration on one rail. A device limits a registration's size, hence the segments, whose size
 * is a power of two of at least 1 MiB. One allocation. */
struct keys {
    uint64_t segment_bytes;
    uint32_t count;
    struct key segments[];
};

struct region {
    struct node *node;
    unsigned refs; /* keep the struct; only the gate keeps the memory */
    struct gate gate;

    uint64_t size;
    unsigned ways;
    bool gpu, remote, read_only, write_only;
    bool holds_descriptor, holds_mapping; /* and so counts against its owner's quotas */
    bool holds_dmabuf;
    uint32_t chunk_count; /* descriptors that the GPU channel may keep for it */
    uint8_t misalignment; /* its address modulo 8 */
    char *why;            /* or NULL */

    struct home home;

    /* The shared way: the region starts fd_offset bytes into the memfd, and is mapped at base. */
    uint8_t *base;
    int fd;
    uint64_t fd_offset;

    /* By rail: ours, or for a peer's region the peer's. Shared and direct regions have all; others none. */
    struct keys *keys[RAILS_MAX];
    struct agent_memory *agent_memory; /* the GPU channel's */
    struct file *file;                 /* the file channel's */

    struct client *client; /* the owner; NULL for the pool and for a peer's */
    uint32_t handle;
    struct list memberships; /* struct member */

    unsigned stray_commits; /* windows that are being written to it, and whose connection has ended */

    struct waiter closing;
    struct work unmapping;
    bool released; /* closed, and its memory let go */
};

/* None of these needs the lock until the region is known to others. */
struct region *region_new(struct node *node, uint64_t size);
int region_map(struct region *region, int fd, uint64_t offset, struct failure *failure); /* takes fd */
/* Spares the engine the page faults. */
void region_prefault(struct region *region);
void region_unmap(struct region *region);

/* The client then lasts until the region has been closed and released. */
void region_set_owner(struct region *region, struct client *client, uint32_t handle);

static inline struct region *region_ref(struct region *region)
{
    region->refs++;
    return region;
}

void region_unref(struct region *region);
/* Ends the region's grants and, once nothing touches it, lets go of its memory and sets released. */
void region_close(struct region *region, enum cause cause);

/* Whether its owner may do these things to it. */
static inline enum cause region_check_access(const struct region *region, unsigned access)
{
    if ((access & ACCESS_WRITE) && region->read_only)
        return CAUSE_NO_WRITE;
    return (access & ACCESS_READ) && region->write_only ? CAUSE_NO_READ : CAUSE_NONE;
}

static inline bool region_is_word(const struct region *region, uint64_t offset)
{
    return !region->gpu && !(region->ways & WAY_FILE) &&
           (offset + region->misalignment) % sizeof(uint64_t) == 0;
}

/* Returns the segment that holds offset, and sets where in the segment that is. */
static inline const struct key *keys_find(const struct keys *keys, uint64_t offset, uint64_t *within)
{
    *within = offset & (keys->segment_bytes - 1);
    return &keys->segments[offset >> __builtin_ctzll(keys->segment_bytes)];
}
