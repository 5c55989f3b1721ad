#include "daemon/remote/id_table.h"

#include <stdlib.h>

static bool grow(struct id_table *table, uint32_t capacity)
{
    void **entries = reallocarray(table->entries, capacity, sizeof(*entries));
    if (!entries)
        return false;
    table->entries = entries;
    uint32_t *free_ids = reallocarray(table->free_ids, capacity, sizeof(*free_ids));
    if (!free_ids)
        return false;
    table->free_ids = free_ids;
    for (uint32_t id = capacity; id > table->capacity; id--) {
        entries[id - 1] = NULL;
        free_ids[table->free_count++] = id;
    }
    table->capacity = capacity;
    return true;
}

uint32_t id_table_add(struct id_table *table, void *entry, uint32_t limit)
{
    if (!table->free_count &&
        (table->capacity >= limit || !grow(table, MIN(2 * table->capacity + 16, limit))))
        return 0;
    uint32_t id = table->free_ids[--table->free_count];
    table->entries[id - 1] = entry;
    return id;
}

void id_table_remove(struct id_table *table, uint32_t id)
{
    table->entries[id - 1] = NULL;
    table->free_ids[table->free_count++] = id;
}

void id_table_free(struct id_table *table)
{
    free(table->entries);
    free(table->free_ids);
    *table = (struct id_table){0};
}
