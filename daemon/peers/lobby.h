/* Accepted connections, until they become a link's control connection or a lane. Their number and their time
 * are limited. On the control thread. */
#pragma once

#include "daemon/node.h"
#include "daemon/peers/address.h"

/* Apart, so that a flood at one stage pushes out nobody at the other. */
enum stage { STAGE_PREAMBLE, STAGE_TLS, STAGE_COUNT };

struct lobby {
    struct node *node;
    struct list visitors[STAGE_COUNT]; /* oldest first */
    unsigned counts[STAGE_COUNT];
    unsigned stage_capacity;
    uint64_t quiet_until; /* no complaint is logged before then */
};

void lobby_open(struct lobby *lobby, struct node *node);
void lobby_close(struct lobby *lobby);
/* Without the lock. Takes fd. */
void lobby_enter(struct lobby *lobby, int fd, const union endpoint *from);
/* Logs a warning, unless another was logged a short while ago. */
void lobby_complain(struct lobby *lobby, const char *about, const char *complaint);
