#include "tests/support/store.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "tests/support/check.h"
#include "tests/support/cleanup.h"
#include "tests/support/client.h"
#include "tests/support/pattern.h"
#include "tests/support/scratch.h"

#define FILE_OFFSET 4099 /* where the region begins in its file */

const char *store_kind_name(unsigned kind)
{
    return kind == STORE_FILE ? "file" : memory_name(kind);
}

bool store_kind_needs_gpu(unsigned kind)
{
    return kind != MEMORY_SHARED && kind != MEMORY_MALLOC && kind != STORE_FILE;
}

void store_renew(struct store *store)
{
    static uint64_t seed = 1000;
    pattern_fill(store->model, store->size, ++seed, 0);
    if (store->buffer)
        buffer_write(store->buffer, 0, store->model, store->size);
    else
        require(pwrite(store->fd, store->model, store->size, FILE_OFFSET) == (ssize_t)store->size);
}

static void close_file(void *object)
{
    close(((struct store *)object)->fd);
}

struct store *store_new(gpurdma_client *requester, gpurdma_client *owner, unsigned kind, size_t size)
{
    struct store *store = scoped_alloc(sizeof(*store));
    *store = (struct store){.kind = kind, .size = size, .model = scoped_alloc(size)};
    if (kind == STORE_FILE) {
        store->fd = (int)must_sys(open(scratch_file("store", ""), O_RDWR | O_CLOEXEC));
        cleanup_add(close_file, store);
        must(gpurdma_register_file(owner, store->fd, FILE_OFFSET, size, &store->region));
    } else {
        store->buffer = buffer_new(owner, kind, size, 0);
        store->region = store->buffer->region;
    }
    store_renew(store);
    if (requester != owner)
        store->region = attach(requester, share(store->region, READ_WRITE));
    return store;
}

static void expect_model(const struct store *store, const char *what)
{
    uint8_t *found = scoped_alloc(store->size);
    if (store->buffer)
        buffer_read(store->buffer, 0, found, store->size);
    else
        require(pread(store->fd, found, store->size, FILE_OFFSET) == (ssize_t)store->size);
    if (memcmp(found, store->model, store->size) != 0) {
        size_t at = 0;
        while (found[at] == store->model[at])
            at++;
        fail_because("%s: byte %zu of a %s store is %#x, not %#x", what, at, store_kind_name(store->kind),
                     found[at], store->model[at]);
    }
    cleanup_now(found);
}

void stores_expect_models(struct stores stores, const char *what)
{
    for (size_t i = 0; i < stores.count; i++)
        expect_model(stores.each[i], what);
}
