/* A stack of things to undo, newest first. It belongs to the main thread. */
#pragma once

#include <stdint.h>

/* Returns the object. */
void *cleanup_add(void (*undo)(void *object), void *object);
/* Undoes one object ahead of its turn. */
void cleanup_now(void *object);

uint64_t cleanup_mark(void);
/* Undoes all that was added since the mark; 0 is the start of the program. */
void cleanup_to(uint64_t mark);

/* Zeroed memory, and formatted text, that the cleanup frees. */
void *scoped_alloc(uint64_t size) __attribute__((returns_nonnull));
char *scoped_text(const char *format, ...) __attribute__((format(printf, 1, 2), returns_nonnull));
