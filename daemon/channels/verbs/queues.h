/* What a connection has on the device. Making and freeing it is slow, and done without the lock. */
#pragma once

#include "daemon/channels/verbs/rail.h"

#define SEND_DEPTH_MAX 256
#define SGES_MAX 8
#define RECEIVES_MAX 64 /* and slots of a ring */
#define SLOT_BYTES 1024

/* A work request's id is its position in the send queue, or this bit and the number of its buffer. */
#define RECEIVE_ID (1ULL << 63)

/* The peer finds the ring from the address of the scratch, which it is told. */
struct pinned {
    uint8_t received[RECEIVES_MAX * SLOT_BYTES], sent[RECEIVES_MAX * SLOT_BYTES];
    uint8_t scratch[64]; /* either side reads and writes it, and nobody looks */
};

struct queues {
    struct ibv_comp_channel *channel;
    struct ibv_cq *cq;
    struct ibv_qp *qp;
    struct pinned *pinned;
    struct ibv_mr *mr;
    uint32_t depth, receives, sges, max_inline;
};

/* Makes the id's queue pair and posts every receive. owner becomes the context of the queue pair and of the
 * CQ. Whether or not it succeeds, queues_free follows. */
int queues_make(struct queues *queues, const struct device *device, struct rdma_cm_id *id, void *owner,
                struct failure *failure);
void queues_free(struct queues *queues);
int queues_post_receive(const struct queues *queues, uint32_t buffer);
