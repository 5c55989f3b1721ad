/* A sorted set of intervals that do not overlap. Its members embed the interval as their first field. */
#pragma once

#include <stddef.h>
#include <stdint.h>

struct interval {
    uint64_t start, end;
};

struct intervals {
    struct interval **items;
    size_t count, capacity;
};

void intervals_add(struct intervals *set, struct interval *item);
void intervals_remove(struct intervals *set, struct interval *item);
/* The lowest member that overlaps [start, end), or NULL. */
void *intervals_overlap(const struct intervals *set, uint64_t start, uint64_t end);
void *intervals_find(const struct intervals *set, uint64_t address);
/* The lowest aligned free address for size bytes inside bounds, or 0. */
uint64_t intervals_gap(const struct intervals *set, struct interval bounds, uint64_t size,
                       uint64_t alignment);
