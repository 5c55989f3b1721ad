#include "daemon/monitor/watchdog.h"

#include <systemd/sd-daemon.h>

static void hand_to_control(struct timer *timer)
{
    struct watchdog *watchdog = container_of(timer, struct watchdog, timer);
    control_post(watchdog->node, &watchdog->task);
}

static void tell_supervisor(struct task *task)
{
    struct watchdog *watchdog = container_of(task, struct watchdog, task);
    struct node *node = watchdog->node;
    node_unlock(node);
    sd_notify(false, "WATCHDOG=1");
    node_lock(node);
    timer_set(node, &watchdog->timer, node->now + watchdog->period);
}

void watchdog_start(struct watchdog *watchdog, struct node *node)
{
    uint64_t limit_us;
    if (sd_watchdog_enabled(true, &limit_us) <= 0)
        return;
    *watchdog = (struct watchdog){node, limit_us * MICROSECOND / 4, .timer.fire = hand_to_control};
    task_init(&watchdog->task, tell_supervisor);
    timer_set(node, &watchdog->timer, node->now + watchdog->period);
}
