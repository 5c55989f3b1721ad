#include "daemon/monitor/rows.h"

#include <stdlib.h>

#include "daemon/control/client.h"

struct row_owner *rows_of(const struct rows *rows, const struct client *client)
{
    struct row_owner *owner = rows->owners;
    while (owner && (owner->socket != client->arrived_on || owner->uid != client->uid))
        owner = owner->next;
    return owner;
}

struct row_owner *rows_giver(const struct rows *rows, const struct client *client)
{
    struct row_owner *own = rows_of(rows, client), *largest = rows->owners;
    for (struct row_owner *owner = largest->next; owner; owner = owner->next)
        if (owner->count > largest->count)
            largest = owner;
    return own && own->count + 1 >= largest->count ? own : largest;
}

bool rows_add(struct rows *rows, struct row *row, const struct client *client)
{
    struct row_owner *owner = rows_of(rows, client);
    if (!owner) {
        if (!(owner = malloc(sizeof(*owner))))
            return false;
        *owner = (struct row_owner){.next = rows->owners, .socket = client->arrived_on, .uid = client->uid};
        list_init(&owner->rows);
        rows->owners = owner;
    }
    row->owner = owner;
    list_append(&owner->rows, &row->in_owner);
    owner->count++;
    rows->count++;
    return true;
}

void rows_remove(struct rows *rows, struct row *row)
{
    struct row_owner *owner = row->owner, **place = &rows->owners;
    list_remove(&row->in_owner);
    rows->count--;
    if (--owner->count)
        return;
    while (*place != owner)
        place = &(*place)->next;
    *place = owner->next;
    free(owner);
}
