/* A queue that serves the highest priority first, yet lets a lower one through now and then. */
#pragma once

#include "proto/list.h"

#define FAIR_QUEUE_PATIENCE 8 /* how often a waiting priority is passed over before its turn */

struct fair_queue {
    struct list waiting[PRIORITY_COUNT];
    uint8_t passed_over[PRIORITY_COUNT];
};

void fair_queue_init(struct fair_queue *queue);
bool fair_queue_is_empty(const struct fair_queue *queue);
/* Returns NULL if it is empty. */
void *fair_queue_shift(struct fair_queue *queue, size_t offset);

/* An entry may be taken out again with list_remove. */
static inline void fair_queue_push(struct fair_queue *queue, unsigned priority, struct list *entry)
{
    list_append(&queue->waiting[priority], entry);
}

static inline void fair_queue_put_back(struct fair_queue *queue, unsigned priority, struct list *entry)
{
    list_append(queue->waiting[priority].next, entry);
}

#define fair_queue_pop(queue, type, member) ((type *)fair_queue_shift(queue, offsetof(type, member)))
