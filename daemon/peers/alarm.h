/* libevent's timeouts in nanoseconds. */
#pragma once

#include <event2/event.h>

#include "proto/basics.h"

/* libevent may have no memory for it. Too early is then better than never. */
static inline void alarm_set(struct event *event, uint64_t delay)
{
    struct timeval time = {.tv_sec = delay / SECOND, .tv_usec = delay % SECOND / MICROSECOND};
    if (event_add(event, &time) < 0)
        event_active(event, EV_TIMEOUT, 0);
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
