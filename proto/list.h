/* Intrusive circular lists. A removed entry is an empty list, so removing twice is harmless. */
#pragma once

#include "proto/basics.h"

struct list {
    struct list *next, *prev;
};

static inline void list_init(struct list *list)
{
    list->next = list->prev = list;
}

static inline bool list_empty(const struct list *list)
{
    return list->next == list;
}

/* Puts entry before position, which for a list's head is the end of the list. */
static inline void list_append(struct list *position, struct list *entry)
{
    entry->next = position;
    entry->prev = position->prev;
    position->prev->next = entry;
    position->prev = entry;
}

static inline void list_remove(struct list *entry)
{
    entry->prev->next = entry->next;
    entry->next->prev = entry->prev;
    list_init(entry);
}

/* Moves every entry of from to to, which need not be initialised. */
static inline void list_take(struct list *to, struct list *from)
{
    list_append(from, to);
    list_remove(from);
}

static inline void *list_shift(struct list *list, size_t offset)
{
    struct list *first = list->next;
    if (first == list)
        return NULL;
    list->next = first->next;
    first->next->prev = list;
    list_init(first);
    return (char *)first - offset;
}

#define list_first(list, type, member) (list_empty(list) ? NULL : container_of((list)->next, type, member))
#define list_pop(list, type, member) ((type *)list_shift(list, offsetof(type, member)))

/* The body may remove or free the current entry, and no other. */
// NOLINTBEGIN(bugprone-macro-parentheses)
#define list_for_each(type, entry, list, member)                                                             \
    for (type *entry = container_of((list)->next, type, member), *entry##_next;                              \
         (char *)entry + offsetof(type, member) != (char *)(list) &&                                         \
         (entry##_next = container_of(entry->member.next, type, member), true);                              \
         entry = entry##_next)
// NOLINTEND(bugprone-macro-parentheses)
