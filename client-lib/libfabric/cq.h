/* Completion queues and counters. */
#pragma once

#include "client-lib/libfabric/op.h"

struct cq {
    struct fid_cq fid;
    struct domain *domain;
    unsigned users;
    size_t entry_bytes;
    struct list ops;
    bool has_ops; /* atomic, so that an empty queue is read without the lock */
    struct list bell;
    bool signalled;
    /* With FI_WAIT_FD: an epoll descriptor over the library's queue and the watcher, which fi_trywait puts on
     * the bell. */
    int wait_fd;
    struct sleeper watcher;
};

int cq_open(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **cq, void *context);
void cq_add(struct cq *cq, struct op *op);
/* The endpoint closes, and its entries stay. */
void cq_forget(struct cq *cq, const struct endpoint *endpoint);
/* Without the lock. */
int cq_trywait(struct fid *fid);

struct counter {
    struct fid_cntr fid;
    struct domain *domain;
    unsigned users;
    uint64_t successes, failures;
    struct list bell;
};

int counter_open(struct fid_domain *domain, struct fi_cntr_attr *attr, struct fid_cntr **counter,
                 void *context);
void counter_count(struct counter *counter, int status);
