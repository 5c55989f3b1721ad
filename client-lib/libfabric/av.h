/* Address vectors. Both kinds are tables. */
#pragma once

#include "client-lib/libfabric/domain.h"

struct av_entry {
    struct gpurdma_address address;
    fi_addr_t index;
    UT_hash_handle hh;
    /* The latest endpoint to use it, by its serial, and that endpoint's number for the address. */
    uint64_t user;
    gpurdma_peer peer;
};

struct av {
    struct fid_av fid;
    struct domain *domain;
    unsigned users;
    struct list endpoints;
    uint64_t last_user;
    struct av_entry **entries, *by_address;
    size_t capacity, first_free; /* no free index is lower */
};

int av_open(struct fid_domain *domain, struct fi_av_attr *attr, struct fid_av **av, void *context);
fi_addr_t av_find(const struct av *av, const struct gpurdma_address *address);

static inline struct av_entry *av_at(const struct av *av, fi_addr_t index)
{
    return index < av->capacity ? av->entries[index] : NULL;
}
