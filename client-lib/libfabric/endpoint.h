#pragma once

#include "client-lib/libfabric/av.h"
#include "client-lib/libfabric/cq.h"

/* Beside a call's flags, in a bit that libfabric leaves to providers: success makes no completion. */
#define NO_ENTRY (1ULL << 60)
#define INJECTION (FI_INJECT | NO_ENTRY)

struct side {
    struct cq *cq;
    bool selective;
    uint64_t op_flags;
};

struct endpoint {
    struct fid_ep fid;
    struct domain *domain;
    gpurdma_endpoint *inner;
    gpurdma_peer self;
    uint64_t caps;
    bool enabled, closing;

    struct av *av;
    struct list in_av;
    uint64_t av_serial;
    struct side tx, rx;
    struct counter *counters[DIRECTIONS];

    struct list ops;
    size_t injections; /* the ops that the program cannot wait for */

    /* The first of these untagged receives is a multi-receive buffer, and the others wait their turn. */
    struct list turns;
    size_t min_multi_recv;

    struct remote_key *remote_keys;
    uint64_t last_question;
};

static inline struct endpoint *endpoint_of(struct fid_ep *fid)
{
    return container_of(fid, struct endpoint, fid);
}

static inline struct side *endpoint_side(struct endpoint *endpoint, enum direction direction)
{
    return direction == RECEIVING || direction == INTERNAL ? &endpoint->rx : &endpoint->tx;
}

int endpoint_open(struct fid_domain *domain, struct fi_info *info, struct fid_ep **endpoint, void *context);
int endpoint_peer(struct endpoint *endpoint, fi_addr_t address, gpurdma_peer *peer);
/* FI_ADDR_NOTAVAIL without FI_SOURCE, or if the peer is not in the address vector. */
fi_addr_t endpoint_source(struct endpoint *endpoint, gpurdma_peer peer);

/* A transfer call's frame. Entering checks the call and takes the lock, unless it fails. Leaving gives up the
 * lock and returns the status, after making room if that is -FI_EAGAIN. */
int endpoint_enter(struct endpoint *endpoint, const struct iovec *iov, size_t count, uint64_t unknown_flags);
ssize_t endpoint_leave(struct endpoint *endpoint, int status);

/* Copies buffers of any memory into host memory before it returns. */
int endpoint_gather(struct endpoint *endpoint, void *to, const struct iovec *iov, size_t count, size_t bytes);

static inline size_t iov_bytes(const struct iovec *iov, size_t count)
{
    size_t bytes = 0;
    for (size_t i = 0; i < count; i++)
        if (__builtin_add_overflow(bytes, iov[i].iov_len, &bytes))
            return SIZE_MAX;
    return bytes;
}

static inline void iov_to_ranges(struct gpurdma_range *ranges, const struct iovec *iov, size_t count)
{
    for (size_t i = 0; i < count; i++)
        ranges[i] = (struct gpurdma_range){iov[i].iov_base, iov[i].iov_len};
}
