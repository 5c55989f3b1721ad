/* What a connection has on the device. Making and freeing it is slow, and done without the lock. */
#pragma once

#include "daemon/channels/verbs/rail.h"

#define SEND_DEPTH_MAX 256
#define SGES_MAX 8
#define RECEIVES_MAX 16
#define SEND_BUFFERS 8
#define MESSAGE_BYTES 2048

/* A work request's id is its position in the send queue, or this bit and the number of its buffer. */
#define RECEIVE_ID (1ULL << 63)

/* One SEND: the next bytes of the stream of frames, if any. */
struct message {
    uint32_t credits; /* receives that the sender has posted again since it last told */
    uint8_t bytes[MESSAGE_BYTES - sizeof(uint32_t)];
};

struct pinned {
    struct message received[RECEIVES_MAX], sent[SEND_BUFFERS];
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
