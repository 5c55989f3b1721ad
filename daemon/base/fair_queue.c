#include "daemon/base/fair_queue.h"

void fair_queue_init(struct fair_queue *queue)
{
    *queue = (struct fair_queue){0};
    for (int priority = 0; priority < PRIORITY_COUNT; priority++)
        list_init(&queue->waiting[priority]);
}

bool fair_queue_is_empty(const struct fair_queue *queue)
{
    for (int priority = 0; priority < PRIORITY_COUNT; priority++)
        if (!list_empty(&queue->waiting[priority]))
            return false;
    return true;
}

/* Each priority gives way only to the next one that waits, so the shares fall geometrically. */
void *fair_queue_shift(struct fair_queue *queue, size_t offset)
{
    int chosen = -1;
    for (int priority = PRIORITY_COUNT - 1; priority >= 0; priority--) {
        if (list_empty(&queue->waiting[priority]))
            continue;
        if (chosen >= 0 && queue->passed_over[priority]++ < FAIR_QUEUE_PATIENCE)
            break;
        queue->passed_over[priority] = 0;
        chosen = priority;
    }
    return chosen < 0 ? NULL : list_shift(&queue->waiting[chosen], offset);
}
