#include "daemon/config/keys.h"

#include <ctype.h>
#include <string.h>

static bool same_letters(const char *typed, const char *name)
{
    for (;; typed++, name++) {
        typed += strspn(typed, "-_ \t");
        name += strspn(name, "-");
        if (tolower((unsigned char)*typed) != *name)
            return false;
        if (!*name)
            return true;
    }
}

static bool is_of_kind(const struct setting_table *table, const char *kind)
{
    return table->kind && kind ? !strcmp(table->kind, kind) : table->kind == kind;
}

struct setting_key key_find(const char *kind, const char *typed)
{
    for (size_t i = 0; i < setting_table_count; i++)
        for_each_setting (setting, setting_tables[i])
            if (is_of_kind(setting_tables[i], kind) && same_letters(typed, setting->name))
                return (struct setting_key){setting_tables[i], setting};
    return (struct setting_key){0};
}

void keys_offer(struct nearest *nearest, const char *kind)
{
    for (size_t i = 0; i < setting_table_count; i++)
        for_each_setting (setting, setting_tables[i])
            if (is_of_kind(setting_tables[i], kind))
                nearest_offer(nearest, setting->name);
}
