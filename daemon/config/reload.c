#include "daemon/config/reload.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/base/log.h"

static bool sections_equal(const struct setting_table *table, const struct named_sections *old,
                           const struct named_sections *next)
{
    bool equal = old->count == next->count;
    for (size_t i = 0; equal && i < old->count; i++) {
        const void *left = (char *)old->items + i * table->section_size;
        const void *right = (char *)next->items + i * table->section_size;
        equal = !strcmp(*(char *const *)left, *(char *const *)right);
        for_each_setting (setting, table)
            equal = equal && setting_equal(setting, left, right);
    }
    return equal;
}

/* Notes what differs, and gives next the running values of what needs a restart. */
static void compare(const struct options *running, struct options *next, json_t *changed, json_t *kept)
{
    for (size_t i = 0; i < setting_table_count; i++) {
        const struct setting_table *table = setting_tables[i];
        void *old = options_area(running, table), *values = options_area(next, table);
        if (table->kind) {
            if (!sections_equal(table, old, values))
                json_array_append_new(changed, json_sprintf("[%s]", table->kind));
            continue;
        }
        for_each_setting (setting, table) {
            if (!setting_equal(setting, old, values))
                json_array_append_new(setting->needs_restart ? kept : changed, json_string(setting->name));
            if (setting->needs_restart)
                setting_share(setting, values, old);
        }
    }
    if (options_costs_differ(running, next))
        json_array_append_new(changed, json_string("[costs]"));
}

static int prepare(struct node *node, const struct options *next, void **prepared, struct failure *failure)
{
    for (size_t i = 0; i < setting_table_count; i++) {
        if (!setting_tables[i]->prepare || setting_tables[i]->prepare(node, next, &prepared[i], failure) == 0)
            continue;
        while (i--)
            if (setting_tables[i]->abandon)
                setting_tables[i]->abandon(node, prepared[i]);
        return -EINVAL;
    }
    return 0;
}

/* Leaves the settings that are not in force in next. */
static int apply(struct node *node, struct options *next, struct failure *failure)
{
    void **prepared = calloc(setting_table_count, sizeof(void *));
    if (!prepared)
        return failure_set(failure, CAUSE_NO_MEMORY, "out of memory");
    int status = options_check(next, failure);
    if (status == 0)
        status = prepare(node, next, prepared, failure);
    if (status == 0) {
        node_lock(node);
        struct options old = node->options;
        node->options = *next;
        *next = old;
        for (size_t i = 0; i < setting_table_count; i++)
            if (setting_tables[i]->commit)
                setting_tables[i]->commit(node, &old, prepared[i]);
        node_unlock(node);
    }
    free(prepared);
    return status;
}

int settings_reload(struct node *node, json_t **report, struct failure *failure)
{
    if (node->stopping)
        return failure_set(failure, CAUSE_INVALID, "the daemon is stopping; the next one will read the file");
    struct options next;
    json_t *changed = json_array(), *kept = json_array();
    int status = options_read_again(&next, &node->options, failure);
    bool shared = status == 0;
    if (status == 0) {
        compare(&node->options, &next, changed, kept);
        status = apply(node, &next, failure);
    }
    options_free(&next, shared);

    if (status < 0)
        log_error("%s; the old settings stay", failure->text);
    else
        log_info("reloaded; settings changed: %zu", json_array_size(changed));
    for (size_t i = 0; status == 0 && i < json_array_size(kept); i++)
        log_warning("%s changes only with a restart", json_string_value(json_array_get(kept, i)));
    if (status == 0 && report)
        *report = json_pack("{sO sO}", "changed", changed, "needs_restart", kept);
    json_decref(changed);
    json_decref(kept);
    return status;
}
