#include "tests/cuda/intervals.h"

#include "tests/cuda/double.h"

#include <stdlib.h>
#include <string.h>

static size_t first_ending_after(const struct intervals *set, uint64_t address)
{
    size_t low = 0;
    for (size_t high = set->count; low < high;) {
        size_t middle = (low + high) / 2;
        if (set->items[middle]->end > address)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

void intervals_add(struct intervals *set, struct interval *item)
{
    if (set->count == set->capacity) {
        set->capacity = set->capacity * 2 + 16;
        set->items = reallocarray(set->items, set->capacity, sizeof(void *));
        if (!set->items)
            die("out of memory");
    }
    size_t place = first_ending_after(set, item->start);
    memmove(&set->items[place + 1], &set->items[place], (set->count++ - place) * sizeof(void *));
    set->items[place] = item;
}

void intervals_remove(struct intervals *set, struct interval *item)
{
    size_t place = first_ending_after(set, item->start);
    memmove(&set->items[place], &set->items[place + 1], (--set->count - place) * sizeof(void *));
}

void *intervals_overlap(const struct intervals *set, uint64_t start, uint64_t end)
{
    size_t place = first_ending_after(set, start);
    return start < end && place < set->count && set->items[place]->start < end ? set->items[place] : NULL;
}

void *intervals_find(const struct intervals *set, uint64_t address)
{
    return intervals_overlap(set, address, address + 1);
}

uint64_t intervals_gap(const struct intervals *set, struct interval bounds, uint64_t size, uint64_t alignment)
{
    uint64_t start = roundup(bounds.start, alignment);
    for (size_t i = first_ending_after(set, start); start <= bounds.end && size <= bounds.end - start; i++) {
        if (i == set->count || set->items[i]->start >= start + size)
            return start;
        start = roundup(set->items[i]->end, alignment);
    }
    return 0;
}
