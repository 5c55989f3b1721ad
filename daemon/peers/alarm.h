/* libevent's timeouts in nanoseconds. */
#pragma once

#include <event2/event.h>

#include "proto/basics.h"

static inline void alarm_set(struct event *event, uint64_t delay)
{
    struct timeval time = {.tv_sec = delay / SECOND, .tv_usec = delay % SECOND / MICROSECOND};
    event_add(event, &time);
}

static inline void event_drop(struct event **event)
{
    if (*event)
        event_free(*event);
    *event = NULL;
}

/* Returns the delay before the next try, and lengthens the one after it. The first is 0. */
static inline uint64_t back_off(uint64_t *delay, uint64_t limit)
{
    uint64_t current = MIN(*delay, limit);
    *delay = current ? 2 * current : MILLISECOND;
    return current;
}
