/* The libfabric provider, which uses the library's public calls only.
 *
 * A domain is a client, and an endpoint an endpoint. One lock a domain guards all its objects. The functions
 * in this folder's headers expect it to be held, unless they open an object or say otherwise. */
#pragma once

#define HASH_NONFATAL_OOM 1
#include <errno.h>
#include <gpurdma.h>
#include <pthread.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <rdma/providers/fi_log.h>
#include <stdio.h>
#include <stdlib.h>
#include <uthash.h>

#undef container_of
#include "proto/list.h"

#define PROVIDER_NAME "gpurdma"
#define PROTOCOL_VERSION 1
#define INJECT_BYTES 1024U
#define IOV_LIMIT 8U
#define TX_OP_FLAGS                                                                                          \
    (FI_COMPLETION | FI_INJECT | FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE |          \
     FI_MATCH_COMPLETE)
#define RX_OP_FLAGS (FI_COMPLETION | FI_MULTI_RECV)

/* For a table's entry of any signature. */
#define NOT_OFFERED ((void *)not_offered)
#define FID_OPS(on_close, on_bind, on_control)                                                               \
    {                                                                                                        \
        .size = sizeof(struct fi_ops), .close = (on_close), .bind = (on_bind), .control = (on_control),      \
        .ops_open = NOT_OFFERED                                                                              \
    }

extern struct fi_provider provider;

struct fabric {
    struct fid_fabric fid;
    unsigned users; /* atomic */
};

/* None of these needs a lock. */
ssize_t not_offered(void);
/* libfabric's negative error for one of the library's. */
int fabric_error(int status);
/* The same for a call that has just failed, whose cause it logs. */
int fabric_failure(int status);
/* Logs the text, and returns the error. */
int refuse(int error, const char *text);

int info_get(uint32_t version, const char *node, const char *service, uint64_t flags,
             const struct fi_info *hints, struct fi_info **info);
/* Returns what the provider cannot give of the hints, or NULL. */
const char *info_obstacle(const struct fi_info *hints);
int eq_open(struct fid_fabric *fabric, struct fi_eq_attr *attr, struct fid_eq **eq, void *context);

extern struct fi_ops_atomic no_atomics;
extern struct fi_ops_collective no_collectives;
