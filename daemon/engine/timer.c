#include "daemon/node.h"

void timer_clear(struct node *node, struct timer *timer)
{
    heap_remove(&node->engine.timers, &timer->node);
}

void timer_set(struct node *node, struct timer *timer, uint64_t when)
{
    heap_insert(&node->engine.timers, &timer->node, when);
}

void timers_fire_due(struct node *node)
{
    for (struct heap_node *due; (due = heap_take_up_to(&node->engine.timers, node->now));) {
        struct timer *timer = container_of(due, struct timer, node);
        timer->fire(timer);
    }
}
