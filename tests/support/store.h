/* Memory of any kind, files included, as a requester sees it, with a model of what it should hold. */
#pragma once

#include "tests/support/buffer.h"

enum { STORE_FILE = MEMORY_KINDS, STORE_KINDS };

struct store {
    gpurdma_region *region; /* attached, unless the requester is the owner */
    struct buffer *buffer;  /* NULL for a file */
    int fd;
    unsigned kind;
    size_t size;
    uint8_t *model;
};

/* Some stores, which a layout may use. */
struct stores {
    struct store *const *each;
    size_t count;
};

#define STORES(...)                                                                                          \
    ((struct stores){(struct store *[]){__VA_ARGS__}, ARRAY_SIZE(((struct store *[]){__VA_ARGS__}))})

const char *store_kind_name(unsigned kind);
bool store_kind_needs_gpu(unsigned kind);

/* The kind is an enum memory or STORE_FILE. No two stores hold the same bytes. */
struct store *store_new(gpurdma_client *requester, gpurdma_client *owner, unsigned kind, size_t size);
/* Gives the store and its model new bytes. */
void store_renew(struct store *store);
/* Fails with `what` at the first byte that differs from a model. */
void stores_expect_models(struct stores stores, const char *what);
