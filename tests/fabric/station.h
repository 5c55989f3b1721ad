/* A libfabric endpoint on the provider, with all that it needs, made through libfabric's own calls. */
#pragma once

#include <rdma/fi_cm.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

#undef container_of
#include "tests/support/support.h"

#define API_VERSION FI_VERSION(1, 17)
#define CONTEXT(number) ((void *)(uintptr_t)(number))

struct station_options {
    uint64_t caps, bind_flags;
    int mr_mode;
    enum fi_cq_format format; /* default: tagged */
    enum fi_wait_obj wait;
    enum fi_av_type av_type;
    bool counters;
};

struct station {
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cq *tx, *rx;
    struct fid_cntr *sent, *received;
    struct fid_ep *ep;
};

/* Before libfabric's first call. */
void stations_find_provider(void);
struct fi_info *hints_new(uint64_t caps);
/* The cleanup closes it, and what fid_scoped is given. */
struct station *station_new(const struct daemon *daemon, struct station_options options);
void fid_scoped(struct fid *fid);
/* Inserts the other's address. */
fi_addr_t station_meet(const struct station *station, const struct station *other);

/* These wait for the next entry, and fail unless it has this context, and this error or none. */
struct fi_cq_tagged_entry expect_entry(struct fid_cq *cq, void *context);
struct fi_cq_err_entry expect_failure(struct fid_cq *cq, void *context, int error);
void expect_empty(struct fid_cq *cq);

/* Host memory with the seed's pattern. */
uint8_t *bytes_new(size_t size, uint64_t seed);
void expect_bytes(const void *bytes, size_t size, uint64_t seed, uint64_t position);
