#include "daemon/memory/handle.h"

#include "daemon/remote/attached.h"
#include "proto/ring.h"

static enum cause add(struct handles *handles, uint32_t number, struct handle **added)
{
    if (number > RING_HANDLES_MAX)
        return CAUSE_QUOTA;
    if (!number || handle_find(handles, number))
        return CAUSE_INVALID;
    if (number >= handles->capacity) {
        uint32_t capacity = MIN(2 * number + 14, RING_HANDLES_MAX + 1);
        struct handle **table = reallocarray(handles->table, capacity, sizeof(void *));
        if (!table)
            return CAUSE_NO_MEMORY;
        memset(table + handles->capacity, 0, (capacity - handles->capacity) * sizeof(void *));
        handles->table = table;
        handles->capacity = capacity;
    }
    struct handle *handle = calloc(1, sizeof(*handle));
    if (!handle)
        return CAUSE_NO_MEMORY;
    handle->refs = 1;
    handle->number = number;
    *added = handles->table[number] = handle;
    return CAUSE_NONE;
}

enum cause handle_add_own(struct handles *handles, uint32_t number, struct region *region)
{
    struct handle *handle;
    enum cause cause = add(handles, number, &handle);
    if (cause)
        return cause;
    handle->own = region_ref(region);
    handles->own_count++;
    return CAUSE_NONE;
}

enum cause handle_add_attached(struct handles *handles, uint32_t number, const struct grant_id *id,
                               struct grant *grant, uint32_t member)
{
    struct handle *handle;
    enum cause cause = add(handles, number, &handle);
    if (cause)
        return cause;
    handle->grant_id = *id;
    handle->grant = grant ? grant_ref(grant) : NULL;
    handle->member = member;
    handles->attached_count++;
    return CAUSE_NONE;
}

void handle_remove(struct handles *handles, uint32_t number)
{
    struct handle *handle = handles->table[number];
    handles->table[number] = NULL;
    if (handle->own)
        handles->own_count--;
    else
        handles->attached_count--;
    handle_unref(handle);
}

void handle_unref(struct handle *handle)
{
    if (!handle || --handle->refs)
        return;
    region_unref(handle->own);
    grant_unref(handle->grant);
    free(handle);
}

static enum cause find_grant(struct node *node, struct handle *handle)
{
    struct grant *grant = handle->grant;
    if (grant && grant->link)
        return attached_demand(grant);
    if (grant && !grant->gate.closed)
        return CAUSE_NONE;

    enum cause cause = grant_lookup(node, &handle->grant_id, &grant);
    if (cause == CAUSE_UNKNOWN_GRANT && handle->grant)
        return handle->grant->gate.closed;
    if (cause)
        return cause;
    grant_unref(handle->grant);
    handle->grant = grant_ref(grant);
    return CAUSE_NONE;
}

enum cause handle_resolve(struct node *node, struct handle *handle, unsigned access, struct region **region)
{
    if (handle->failure)
        return handle->failure;
    if (handle->own) {
        *region = handle->own;
        return (access & ACCESS_WRITE) && handle->own->read_only ? CAUSE_NO_WRITE : CAUSE_NONE;
    }
    enum cause cause = find_grant(node, handle);
    return cause ? cause : grant_member(handle->grant, handle->member, access, region);
}
