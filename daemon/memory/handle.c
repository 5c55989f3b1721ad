#include "daemon/memory/handle.h"

#include "daemon/remote/attached.h"
#include "proto/ring.h"

struct handle *handle_new_own(struct region *region)
{
    struct handle *handle = malloc(sizeof(*handle));
    if (handle)
        *handle = (struct handle){.refs = 1, .own = region_ref(region)};
    return handle;
}

struct handle *handle_new_attached(const struct grant_id *id, struct grant *grant, uint32_t member)
{
    struct handle *handle = malloc(sizeof(*handle));
    if (handle)
        *handle = (struct handle){
            .refs = 1, .grant_id = *id, .grant = grant ? grant_ref(grant) : NULL, .member = member};
    return handle;
}

static enum cause make_room(struct handles *handles, uint32_t number)
{
    if (number > RING_HANDLES_MAX)
        return CAUSE_QUOTA;
    if (!number || handle_find(handles, number))
        return CAUSE_INVALID;
    if (number < handles->capacity)
        return CAUSE_NONE;
    uint32_t capacity = MIN(2 * number + 14, RING_HANDLES_MAX + 1);
    struct handle **table = reallocarray(handles->table, capacity, sizeof(void *));
    if (!table)
        return CAUSE_NO_MEMORY;
    memset(table + handles->capacity, 0, (capacity - handles->capacity) * sizeof(void *));
    handles->table = table;
    handles->capacity = capacity;
    return CAUSE_NONE;
}

static enum cause add(struct handles *handles, uint32_t number, struct handle *handle)
{
    enum cause cause = handle ? make_room(handles, number) : CAUSE_NO_MEMORY;
    if (cause) {
        handle_unref(handle);
        return cause;
    }
    handle->number = number;
    handles->table[number] = handle;
    *(handle->own ? &handles->own_count : &handles->attached_count) += 1;
    return CAUSE_NONE;
}

enum cause handle_add_own(struct handles *handles, uint32_t number, struct region *region)
{
    return add(handles, number, handle_new_own(region));
}

enum cause handle_add_attached(struct handles *handles, uint32_t number, const struct grant_id *id,
                               struct grant *grant, uint32_t member)
{
    return add(handles, number, handle_new_attached(id, grant, member));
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
        return region_check_access(handle->own, access);
    }
    enum cause cause = find_grant(node, handle);
    return cause ? cause : grant_member(handle->grant, handle->member, access, region);
}
