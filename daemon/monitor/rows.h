/* The rows of a table that all tenants share. When it is full, the tenant with the most rows gives way, so
 * that none can push another's out. */
#pragma once

#include <sys/types.h>

#include "proto/list.h"

struct client;
struct listening;

/* A tenant that may be gone. It lasts as long as it has rows. */
struct row_owner {
    struct row_owner *next;
    const struct listening *socket;
    uid_t uid;
    struct list rows; /* oldest first */
    unsigned count;
};

struct row {
    struct row_owner *owner;
    struct list in_owner;
};

/* Zero it to begin. */
struct rows {
    struct row_owner *owners;
    unsigned count;
};

/* NULL if the client's tenant has no rows. */
struct row_owner *rows_of(const struct rows *rows, const struct client *client);
/* Of a table that is not empty: who gives way to this client, which may be its own tenant. */
struct row_owner *rows_giver(const struct rows *rows, const struct client *client);
/* Returns false when out of memory. */
bool rows_add(struct rows *rows, struct row *row, const struct client *client);
void rows_remove(struct rows *rows, struct row *row);
