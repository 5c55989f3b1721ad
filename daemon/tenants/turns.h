/* Tasks that wait for the same allowance, and get it in turn. */
#pragma once

#include "daemon/engine/loop.h"

struct turns {
    struct node *node;
    struct list waiting;
    const struct task *served; /* the latest; only compared */
    struct timer timer;
};

void turns_init(struct turns *turns, struct node *node);
/* The task is run by then at the latest. If it is queued already, here or elsewhere, it stays there. */
void turns_wait(struct turns *turns, struct task *task, uint64_t until);
/* Runs them all, beginning after the one that was served last. */
void turns_wake(struct turns *turns);
void turns_end(struct turns *turns);
