#include "client-lib/protection.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "client-lib/error.h"

struct protection {
    uintptr_t start, end;
    bool writable;
};

/* A line begins "START-END rwxp". Ranges that cannot be read are left out. */
static int add_line(struct protections *protections, const char *line)
{
    char *rest;
    struct protection range = {.start = strtoull(line, &rest, 16)};
    if (*rest != '-')
        return 0;
    range.end = strtoull(rest + 1, &rest, 16);
    if (rest[0] != ' ' || rest[1] != 'r')
        return 0;
    range.writable = rest[2] == 'w';

    if (protections->count == protections->capacity) {
        size_t capacity = MAX(256, 2 * protections->capacity);
        struct protection *ranges = reallocarray(protections->ranges, capacity, sizeof(*ranges));
        if (!ranges)
            return fail_memory();
        protections->ranges = ranges;
        protections->capacity = capacity;
    }
    protections->ranges[protections->count++] = range;
    return 0;
}

static int load(struct protections *protections)
{
    /* /proc/self is empty once the main thread has exited. */
    FILE *maps = fopen("/proc/thread-self/maps", "re");
    if (!maps && errno == ENOENT)
        maps = fopen("/proc/self/maps", "re");
    if (!maps && errno == ENOENT)
        return fail(-EOPNOTSUPP,
                    "host memory cannot be checked without /proc; mount it, or use gpurdma_alloc");
    if (!maps)
        return fail_system(errno, "read /proc/self/maps");
    char *line = NULL;
    size_t capacity = 0;
    int status = 0;
    while (status == 0 && getline(&line, &capacity, maps) > 0)
        status = add_line(protections, line);
    free(line);
    fclose(maps);
    return status;
}

/* PROCMAP_QUERY, of Linux 6.11, whose cost does not grow with the number of mappings. Returns 0 if there is
 * no answer, or the range is not within one readable mapping. */
static int ask_kernel(const void *address, size_t size)
{
    enum { READABLE = 1, WRITABLE = 2 };
    struct {
        uint64_t size, query_flags, address, start, end, flags, more[7];
    } query = {.size = sizeof(query), .address = (uintptr_t)address};
    int maps = open("/proc/thread-self/maps", O_RDONLY | O_CLOEXEC);
    if (maps < 0)
        return 0;
    bool answered = ioctl(maps, _IOWR('f', 17, query), &query) == 0;
    close(maps);
    if (!answered || !(query.flags & READABLE) || size > query.end - query.address)
        return 0;
    return query.flags & WRITABLE ? ACCESS_READ | ACCESS_WRITE : ACCESS_READ;
}

static size_t first_ending_after(const struct protections *protections, uintptr_t address)
{
    size_t low = 0, high = protections->count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (protections->ranges[middle].end <= address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

int protections_access(struct protections *protections, const void *address, size_t size)
{
    int told = protections->asked ? 0 : ask_kernel(address, size);
    protections->asked = true;
    if (told)
        return told;
    int status = protections->count ? 0 : load(protections);
    if (status < 0)
        return status;
    int access = ACCESS_READ | ACCESS_WRITE;
    uintptr_t next = (uintptr_t)address, end = next + size;
    for (size_t i = first_ending_after(protections, next); next < end; i++) {
        if (i == protections->count || protections->ranges[i].start > next)
            return fail(-EINVAL,
                        "of the %zu bytes at %p, address %#" PRIxPTR
                        " is not mapped or not readable; register "
                        "only memory that is allocated",
                        size, address, next);
        if (!protections->ranges[i].writable)
            access = ACCESS_READ;
        next = protections->ranges[i].end;
    }
    return access;
}

void protections_free(struct protections *protections)
{
    free(protections->ranges);
}
