/* A growing table from small numbers, never 0, to pointers. Zero it to begin. */
#pragma once

#include "proto/basics.h"

struct id_table {
    void **entries;
    uint32_t *free_ids;
    uint32_t capacity, free_count;
};

/* Returns the new id, or 0 if the table has limit entries or memory is out. */
uint32_t id_table_add(struct id_table *table, void *entry, uint32_t limit);
void id_table_remove(struct id_table *table, uint32_t id);
void id_table_free(struct id_table *table);

static inline void *id_table_find(const struct id_table *table, uint32_t id)
{
    return id - 1 < table->capacity ? table->entries[id - 1] : NULL;
}
