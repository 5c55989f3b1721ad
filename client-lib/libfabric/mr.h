/* Memory regions. Only those for RMA are registered with the library; messages need none. */
#pragma once

#include "client-lib/libfabric/domain.h"

struct mr {
    struct fid_mr fid;
    struct domain *domain;
    UT_hash_handle hh;
    unsigned users; /* local operations */
    uint8_t *address;
    size_t size;
    gpurdma_region *region; /* or NULL */
    unsigned remote_access; /* GPURDMA_READ, GPURDMA_WRITE; without any it has no key */
    char token[GPURDMA_TOKEN_MAX];
};

extern struct fi_ops_mr mr_ops;

struct mr *mr_find(const struct domain *domain, uint64_t key);
