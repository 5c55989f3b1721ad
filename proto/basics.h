/* The few macros and inline helpers that every side needs. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/param.h> /* MIN, MAX, roundup */
#include <time.h>

#define GPURDMA_VERSION "0.1.0"
#define DEFAULT_SOCKET "/run/gpurdma/gpurdma.sock"
#define ADMIN_SUFFIX ".admin" /* after the socket's path, it gives the admin socket's */

#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))
#define container_of(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))
#define likely(condition) __builtin_expect(!!(condition), 1)
#define unlikely(condition) __builtin_expect(!!(condition), 0)

#define KIB ((uint64_t)1024)
#define MIB (1024 * KIB)
#define MICROSECOND ((uint64_t)1000)
#define MILLISECOND (1000 * MICROSECOND)
#define SECOND (1000 * MILLISECOND)

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "rings, frames and tokens are little-endian");

/* The same bits as GPURDMA_WAY_*, GPURDMA_CHANNEL_* and GPURDMA_READ/WRITE. */
enum { WAY_SHARED = 1, WAY_DIRECT = 2, WAY_IPC = 4, WAY_STAGED = 8, WAY_FILE = 16 };
enum {
    CHANNEL_MEMCPY = 1,
    CHANNEL_TCP = 2,
    CHANNEL_VERBS = 4,
    CHANNEL_GPU = 8,
    CHANNEL_STAGED = 16,
    CHANNEL_FILE = 32,
};
/* The same bits as GPURDMA_DURABLE and those after it. */
enum { COPY_DURABLE = 2, COPY_PACK_SRC = 4, COPY_PACK_DST = 8, COPY_NO_PACK_SRC = 16, COPY_NO_PACK_DST = 32 };
/* For copies that a running kernel awaits: a GPU is reached only by contiguous copies to and from the host.
 */
enum { COPY_PLAIN = 1 << 14 };
enum { ACCESS_READ = 1, ACCESS_WRITE = 2 };
enum priority { PRIORITY_BULK, PRIORITY_NORMAL, PRIORITY_URGENT, PRIORITY_COUNT };

const char *way_name(unsigned way);
const char *channel_name(unsigned channel);
const char *priority_name(unsigned priority);

static inline uint64_t clock_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec;
}

static inline bool range_fits(uint64_t offset, uint64_t size, uint64_t limit)
{
    return size <= limit && offset <= limit - size;
}

enum atomic_kind { ATOMIC_NONE, ATOMIC_SET, ATOMIC_ADD, ATOMIC_COMPARE_SWAP };

/* Returns the word's previous value. */
static inline uint64_t atomic_apply(uint64_t *word, unsigned kind, uint64_t operand, uint64_t expected)
{
    if (kind == ATOMIC_SET)
        return __atomic_exchange_n(word, operand, __ATOMIC_SEQ_CST);
    if (kind == ATOMIC_ADD)
        return __atomic_fetch_add(word, operand, __ATOMIC_SEQ_CST);
    __atomic_compare_exchange_n(word, &expected, operand, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
    return expected;
}
