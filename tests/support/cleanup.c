#include "tests/support/cleanup.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "tests/support/check.h"

struct entry {
    struct entry *older;
    uint64_t number;
    void (*undo)(void *object);
    void *object;
};

static struct entry *newest;
static uint64_t added;

void *cleanup_add(void (*undo)(void *object), void *object)
{
    struct entry *entry = must_alloc(sizeof(*entry));
    *entry = (struct entry){newest, ++added, undo, object};
    newest = entry;
    return object;
}

/* The entry goes first, because undoing may fail and not return. */
static void undo_entry(struct entry **place)
{
    struct entry entry = **place;
    free(*place);
    *place = entry.older;
    entry.undo(entry.object);
}

void cleanup_now(void *object)
{
    struct entry **place = &newest;
    while (*place && (*place)->object != object)
        place = &(*place)->older;
    if (!*place)
        fail_because("the cleanup does not hold %p", object);
    undo_entry(place);
}

uint64_t cleanup_mark(void)
{
    return added;
}

void cleanup_to(uint64_t mark)
{
    while (newest && newest->number > mark)
        undo_entry(&newest);
}

void *scoped_alloc(uint64_t size)
{
    return cleanup_add(free, must_alloc(size));
}

char *scoped_text(const char *format, ...)
{
    char *text;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    must_sys(length);
    return cleanup_add(free, text);
}
