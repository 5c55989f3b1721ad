/* Finds the transfers that a closing client, grant or lease affects, without a walk through all others. */
#pragma once

#include "proto/list.h"
#include "proto/token.h"

#define INDEX_BUCKETS 1024

struct transfer;

struct transfer_index {
    struct list by_grant[INDEX_BUCKETS], by_lease[INDEX_BUCKETS];
    struct list wide; /* those that may use several grants */
};

void index_init(struct transfer_index *index);
/* Once it has its sides. */
void index_add(struct transfer_index *index, struct transfer *transfer);
void index_remove(struct transfer *transfer);

/* Both lists hold other transfers too. Grants' ids and leases are random. */
static inline struct list *index_of_grant(struct transfer_index *index, const struct grant_id *id)
{
    return &index->by_grant[(id->bytes[0] | id->bytes[1] << 8) % INDEX_BUCKETS];
}

static inline struct list *index_of_lease(struct transfer_index *index, uint64_t lease)
{
    return &index->by_lease[lease % INDEX_BUCKETS];
}
