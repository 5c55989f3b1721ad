/* A copy or a fan-out, checked and encoded, that can be submitted any number of times. */
#pragma once

#include "client-lib/client.h"

/* The fields of a ring_request that describe one side. */
struct encoded_side {
    uint64_t at;
    uint32_t layout_bytes;
    uint32_t handle; /* 0 if it has sections */
};

struct encoded_copy {
    gpurdma_client *client;
    struct block *block; /* with the layouts of all sides; NULL if there are none */
    uint64_t size;
    size_t count;
    struct encoded_side src, dsts[RING_FAN_OUT_MAX];
};

/* Both set the last error on failure. */
int encoded_init(struct encoded_copy *copy, const struct gpurdma_layout *const *dsts, size_t count,
                 const struct gpurdma_layout *src);
int encoded_submit(const struct encoded_copy *copy, const struct gpurdma_copy_opts *const *opts,
                   gpurdma_request *requests);
/* Submitted requests go on. */
void encoded_free(const struct encoded_copy *copy);

/* The handles of a side: those of its sections if it has any, else one. */
struct handle_list {
    uint32_t only;
    const struct sections *sections;
};

static inline size_t handle_list_count(struct handle_list list)
{
    return list.sections ? list.sections->count : 1;
}

static inline uint32_t handle_list_at(struct handle_list list, size_t index)
{
    return list.sections ? list.sections->entries[index].handle : list.only;
}

/* Of a destination; or with the index of the count, of the source. */
struct handle_list encoded_handles(const struct encoded_copy *copy, size_t index);
bool handle_list_has(struct handle_list list, uint32_t handle);
