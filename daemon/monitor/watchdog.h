/* Tells a supervisor that asks for it (WatchdogSec=) that the daemon lives. Each sign of life is handed from
 * the engine to the control thread and back, through the lock, so it stops when any of them is stuck. */
#pragma once

#include "daemon/node.h"

struct watchdog {
    struct node *node;
    uint64_t period;
    struct timer timer;
    struct task task;
};

void watchdog_start(struct watchdog *watchdog, struct node *node);
