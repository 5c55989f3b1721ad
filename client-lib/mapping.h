/* Host memory from gpurdma_alloc. It lives as long as any region inside it. Call without the mutex. */
#pragma once

#include <gpurdma.h>

#include "proto/basics.h"

struct mapping {
    uint8_t *address;
    size_t size;
    int fd; /* kept for the next daemon */
    size_t references;
};

int mapping_new(gpurdma_client *client, size_t size, struct mapping **mapping);
/* Returns a new reference to the mapping that holds the whole range, or NULL. */
struct mapping *mapping_get(gpurdma_client *client, void *address, size_t size);
void mapping_put(gpurdma_client *client, struct mapping *mapping, bool forked);
