/* The channels, one table of operations each. */
#pragma once

#include "daemon/engine/op.h"

struct channel {
    unsigned id; /* CHANNEL_* */
    /* Takes the op and ends it exactly once with op_finish. The caller keeps the op's memory until then. */
    void (*start)(struct node *node, struct op *op);
};

extern const struct channel memcpy_channel, staged_channel, gpu_channel, file_channel, tcp_channel,
    verbs_channel;
