#include "proto/basics.h"

static const char *name_of_bit(const char *const *names, size_t count, unsigned bit)
{
    for (size_t i = 0; i < count; i++)
        if (bit == 1U << i)
            return names[i];
    return "unknown";
}

const char *way_name(unsigned way)
{
    static const char *const names[] = {"shared", "direct", "ipc", "staged", "file"};
    return name_of_bit(names, ARRAY_SIZE(names), way);
}

const char *channel_name(unsigned channel)
{
    static const char *const names[] = {"memcpy", "tcp", "verbs", "gpu", "staged", "file"};
    return name_of_bit(names, ARRAY_SIZE(names), channel);
}

const char *priority_name(unsigned priority)
{
    static const char *const names[] = {"bulk", "normal", "urgent"};
    return priority < ARRAY_SIZE(names) ? names[priority] : "unknown";
}
