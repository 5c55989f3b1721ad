#include "daemon/base/event_memory.h"

#include <event2/event.h>
#include <stdlib.h>

#include "proto/basics.h"

#define TRIES 500
#define PAUSE (2 * MILLISECOND)

static void *resize(void *block, size_t size)
{
    for (int tries = 1;; tries++) {
        void *made = realloc(block, size);
        if (made || !size || tries == TRIES)
            return made;
        nanosleep(&(struct timespec){.tv_nsec = PAUSE}, NULL);
    }
}

static void *allocate(size_t size)
{
    return resize(NULL, size);
}

void event_memory_open(void)
{
    event_set_mem_functions(allocate, resize, free);
}
