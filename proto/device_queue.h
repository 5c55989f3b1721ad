/* Device queues: one shared host region, in which kernels post entries and the daemon reports progress. The
 * entries and the words are compiled into programs by gpurdma_device.cuh, so they have a version of their
 * own. No word is changed by both a GPU and a CPU.
 *
 * Entry n of a queue lies in slot n % depth. It is posted once its header has that lap's tag, which the
 * poster stores last, with release. Its slot is the daemon's until the queue's progress has passed it. */
#pragma once

#include "proto/basics.h"
#include "proto/cause.h"

#define DEVICE_FORMAT 1U
#define DEVICE_SETS_MAX 64U     /* of one client; they are numbered from 0 */
#define DEVICE_QUEUES_MAX 4096U /* in all of a client's sets */
#define DEVICE_REGIONS_MAX 4096U
#define DEVICE_DEPTH_MIN 4U
#define DEVICE_DEPTH_MAX 65536U
#define DEVICE_SPIN_US_MAX 1000000U
#define DEVICE_LINE_BYTES 64U

enum device_op {
    DEVICE_COPY = 1,
    DEVICE_PUT_VALUE, /* the first size bytes of source, 8 at most */
    DEVICE_NOTIFY,    /* adds source to word number target, after the data of all entries before it */
    DEVICE_DONE,      /* written by a stopping daemon, for its successor to pass over */
};

struct device_entry {
    union device_header {
        uint64_t word;
        struct {
            uint8_t tag, op;
            uint16_t dst, src; /* indexes into the set's regions */
            uint16_t reserved;
        };
    } header;
    uint64_t target, source, size;
};

_Static_assert(sizeof(struct device_entry) == 32, "format");

static inline uint8_t device_tag(uint64_t entry, uint32_t depth)
{
    return entry & depth ? 2 : 1;
}

/* A queue's progress word: how many entries have succeeded, modulo 2^48, above a status. The status is set
 * once the entry after those has failed and no other is under way. An alarm is a status alone. */
#define DEVICE_STATUS_BITS 16

static inline uint64_t device_status(enum cause cause)
{
    return (uint64_t)MIN(cause, UINT8_MAX) << 8 | (uint8_t)-cause_status(cause);
}

static inline enum cause device_cause(uint64_t word)
{
    return (uint8_t)(word >> 8);
}

/* Alarms tell a kernel that waits for a notification that it waits in vain. Each keeps its first status. */
enum { DEVICE_ALARM_WORDS, DEVICE_ALARM_ANY, DEVICE_ALARM_REGIONS };

static inline void device_raise(uint64_t *word, enum cause cause)
{
    uint64_t seen = __atomic_load_n(word, __ATOMIC_RELAXED);
    if (!device_cause(seen))
        __atomic_compare_exchange_n(word, &seen, seen | device_status(cause), false, __ATOMIC_SEQ_CST,
                                    __ATOMIC_RELAXED);
}

static inline void device_raise_region(uint64_t *alarms, uint32_t index, enum cause cause)
{
    device_raise(&alarms[DEVICE_ALARM_REGIONS + index], cause);
    device_raise(&alarms[DEVICE_ALARM_ANY], cause);
}

/* Where the parts of the region begin. Its first word is one that waiting kernels keep changing, so that the
 * daemon stays attentive. */
struct device_map {
    uint64_t alarms;
    uint64_t progress; /* a line for each queue */
    uint64_t entries;
    uint64_t values; /* the daemon's: 8 bytes a slot, where values are packed for other channels to read */
    uint64_t bytes;
};

static inline struct device_map device_map(uint32_t queues, uint32_t depth, uint32_t regions)
{
    struct device_map map = {.alarms = DEVICE_LINE_BYTES};
    map.progress =
        roundup(map.alarms + (DEVICE_ALARM_REGIONS + regions) * sizeof(uint64_t), DEVICE_LINE_BYTES);
    map.entries = roundup(map.progress + (uint64_t)queues * DEVICE_LINE_BYTES, 2 * DEVICE_LINE_BYTES);
    map.values = map.entries + (uint64_t)queues * depth * sizeof(struct device_entry);
    map.bytes = map.values + (uint64_t)queues * depth * sizeof(uint64_t);
    return map;
}

static inline bool device_depth_is_valid(uint32_t depth)
{
    return depth >= DEVICE_DEPTH_MIN && depth <= DEVICE_DEPTH_MAX && powerof2(depth);
}
