/* Reads the CUDA_DOUBLE_* switches, once. */
#include "tests/cuda/double.h"

#include <stdlib.h>
#include <string.h>

static struct settings values;

static const char *text(const char *name)
{
    const char *value = getenv(name);
    return value && *value ? strdup(value) : NULL;
}

static long number(const char *name, long fallback)
{
    const char *value = getenv(name);
    if (!value || !*value)
        return fallback;
    char *end;
    long parsed = strtol(value, &end, 10);
    if (*end || parsed < 0)
        die("%s must be a number, 0 or more", name);
    return parsed;
}

static void load(void)
{
    values = (struct settings){
        .version = number("CUDA_DOUBLE_VERSION", 13000),
        .gpus = number("CUDA_DOUBLE_GPUS", 2),
        .memory_mib = number("CUDA_DOUBLE_MEMORY_MIB", 16384),
        .bar1_mib = number("CUDA_DOUBLE_BAR1_MIB", 0),
        .dmabuf = number("CUDA_DOUBLE_DMABUF", 1),
        .ipc = number("CUDA_DOUBLE_IPC", 1),
        .ipc_any_user = number("CUDA_DOUBLE_IPC_ANY_USER", 0),
        .vmm = number("CUDA_DOUBLE_VMM", 1),
        .peer = number("CUDA_DOUBLE_PEER", 1),
        .orphans_fault = number("CUDA_DOUBLE_ORPHANS_FAULT", 0),
        .leaks = number("CUDA_DOUBLE_LEAKS", 0),
        .latency_us = number("CUDA_DOUBLE_LATENCY_US", 200),
        .copy_delay_us = number("CUDA_DOUBLE_COPY_DELAY_US", 0),
        .sm_delay_us = number("CUDA_DOUBLE_SM_DELAY_US", 0),
        .open_delay_us = number("CUDA_DOUBLE_OPEN_DELAY_US", 0),
        .close_delay_us = number("CUDA_DOUBLE_CLOSE_DELAY_US", 0),
        .queue_depth = number("CUDA_DOUBLE_QUEUE_DEPTH", 1024),
        .one_queue = number("CUDA_DOUBLE_ONE_QUEUE", 0),
        .fault_after = number("CUDA_DOUBLE_FAULT_AFTER", 0),
        .visible = text("CUDA_DOUBLE_VISIBLE"),
        .attributes = text("CUDA_DOUBLE_ATTRIBUTES"),
        .missing = text("CUDA_DOUBLE_MISSING"),
        .fail = text("CUDA_DOUBLE_FAIL"),
        .turns = text("CUDA_DOUBLE_TURNS"),
        .fault_file = text("CUDA_DOUBLE_FAULT_FILE"),
        .exclusive = text("CUDA_DOUBLE_EXCLUSIVE"),
        .violations = text("CUDA_DOUBLE_VIOLATIONS"),
        .trace = text("CUDA_DOUBLE_TRACE"),
    };
    if (values.gpus > MAX_GPUS)
        die("CUDA_DOUBLE_GPUS must be at most %d", MAX_GPUS);
    if (values.queue_depth == 0)
        die("CUDA_DOUBLE_QUEUE_DEPTH must be at least 1");
}

const struct settings *settings(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return &values;
}

const char *list_lookup(const char *list, const char *name, size_t length)
{
    while (list && *list) {
        if (strcspn(list, "=,") == length && strncmp(list, name, length) == 0)
            return list + length;
        list += strcspn(list, ",");
        list += *list == ',';
    }
    return NULL;
}
