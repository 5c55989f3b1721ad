#include "daemon/tenants/turns.h"

static void time_up(struct timer *timer)
{
    turns_wake(container_of(timer, struct turns, timer));
}

void turns_init(struct turns *turns, struct node *node)
{
    *turns = (struct turns){.node = node, .timer.fire = time_up};
    list_init(&turns->waiting);
}

void turns_wait(struct turns *turns, struct task *task, uint64_t until)
{
    if (list_empty(&task->link))
        list_append(&turns->waiting, &task->link);
    if (!timer_is_set(&turns->timer) || until < turns->timer.node.key)
        timer_set(turns->node, &turns->timer, until);
}

void turns_wake(struct turns *turns)
{
    struct task *last = NULL;
    for (struct task *task; (task = list_pop(&turns->waiting, struct task, link));)
        if (task == turns->served)
            last = task;
        else
            engine_defer(turns->node, task);
    if (last)
        engine_defer(turns->node, last);
}

void turns_end(struct turns *turns)
{
    timer_clear(turns->node, &turns->timer);
}
