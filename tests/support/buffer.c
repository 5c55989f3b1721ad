#include "tests/support/buffer.h"

#include <stdlib.h>
#include <string.h>

#include "proto/process_order.h"
#include "tests/support/check.h"
#include "tests/support/cleanup.h"
#include "tests/support/client.h"
#include "tests/support/gpu_memory.h"
#include "tests/support/pattern.h"

#define READ_BACK_BYTES (8 * MIB)

static struct list buffers = {&buffers, &buffers};

const char *memory_name(enum memory kind)
{
    static const char *const names[MEMORY_KINDS] = {"shared", "malloc", "gpu", "interior", "vmm", "managed"};
    return names[kind];
}

static bool is_host(const struct buffer *buffer)
{
    return buffer->kind == MEMORY_SHARED || buffer->kind == MEMORY_MALLOC;
}

static bool library_allocates(enum memory kind)
{
    return kind == MEMORY_SHARED || kind == MEMORY_GPU;
}

static void forget_region(struct buffer *buffer)
{
    buffer->region = NULL;
    if (library_allocates(buffer->kind))
        buffer->address = NULL;
}

void buffer_release(struct buffer *buffer)
{
    gpurdma_region *region = buffer->region;
    forget_region(buffer);
    must(gpurdma_release(region));
}

static void destroy(void *object)
{
    struct buffer *buffer = object;
    list_remove(&buffer->link);
    if (buffer->region)
        buffer_release(buffer);
    if (buffer->gpu)
        gpu_memory_delete(buffer->gpu);
    if (buffer->kind == MEMORY_MALLOC)
        free(buffer->address);
    free(buffer);
}

struct buffer *buffer_new(gpurdma_client *client, enum memory kind, size_t size, uint64_t seed)
{
    struct buffer *buffer = cleanup_add(destroy, must_alloc(sizeof(*buffer)));
    *buffer = (struct buffer){.client = client, .kind = kind, .size = size};
    list_append(&buffers, &buffer->link);
    if (library_allocates(kind)) {
        void *address;
        must(gpurdma_alloc(client, kind == MEMORY_GPU ? 0 : GPURDMA_HOST, size, &address, &buffer->region));
        buffer->address = address;
    } else {
        if (kind == MEMORY_MALLOC)
            buffer->address = must_alloc(size);
        else
            buffer->gpu = gpu_memory_new(kind, size, &buffer->address);
        must(gpurdma_register(client, buffer->address, size, 0, &buffer->region));
    }
    buffer_fill(buffer, seed);
    return buffer;
}

void buffer_free(struct buffer *buffer)
{
    cleanup_now(buffer);
}

void buffers_forget_client(const gpurdma_client *client)
{
    list_for_each (struct buffer, buffer, &buffers, link)
        if (buffer->client == client)
            forget_region(buffer);
}

gpurdma_region *buffer_attach(gpurdma_client *client, const struct buffer *buffer, unsigned access)
{
    return attach(client, share(buffer->region, access));
}

static uint8_t *range_of(const struct buffer *buffer, size_t offset, size_t size)
{
    require(buffer->address && range_fits(offset, size, buffer->size));
    return buffer->address + offset;
}

static void move_bytes(const struct buffer *buffer, void *dst, const void *src, size_t size)
{
    if (is_host(buffer))
        memcpy(dst, src, size);
    else if (size)
        gpu_memory_copy(dst, src, size);
}

void buffer_write(const struct buffer *buffer, size_t offset, const void *bytes, size_t size)
{
    move_bytes(buffer, range_of(buffer, offset, size), bytes, size);
}

void buffer_read(const struct buffer *buffer, size_t offset, void *bytes, size_t size)
{
    move_bytes(buffer, bytes, range_of(buffer, offset, size), size);
}

void buffer_fill(const struct buffer *buffer, uint64_t seed)
{
    if (is_host(buffer)) {
        pattern_fill(range_of(buffer, 0, buffer->size), buffer->size, seed, 0);
        return;
    }
    uint8_t *bytes = scoped_alloc(buffer->size);
    pattern_fill(bytes, buffer->size, seed, 0);
    buffer_write(buffer, 0, bytes, buffer->size);
    cleanup_now(bytes);
}

static size_t matching_bytes(const struct buffer *buffer, size_t offset, size_t size, uint64_t seed,
                             uint64_t position)
{
    if (is_host(buffer))
        return pattern_match(range_of(buffer, offset, size), size, seed, position);
    uint8_t *bytes = scoped_alloc(MIN(size, READ_BACK_BYTES));
    size_t same = 0;
    for (size_t read = 0; same == read && read < size;) {
        size_t length = MIN(size - read, READ_BACK_BYTES);
        buffer_read(buffer, offset + read, bytes, length);
        same += pattern_match(bytes, length, seed, position + read);
        read += length;
    }
    cleanup_now(bytes);
    return same;
}

bool buffer_holds(const struct buffer *buffer, size_t offset, size_t size, uint64_t seed, uint64_t position)
{
    return matching_bytes(buffer, offset, size, seed, position) == size;
}

void buffer_expect(const struct buffer *buffer, size_t offset, size_t size, uint64_t seed, uint64_t position)
{
    size_t same = matching_bytes(buffer, offset, size, seed, position);
    if (same != size)
        fail_because("of %zu bytes at %zu in a %s buffer, only the first %zu are pattern %lu from %lu", size,
                     offset, memory_name(buffer->kind), same, seed, position);
}

void buffer_expect_all(const struct buffer *buffer, uint64_t seed)
{
    buffer_expect(buffer, 0, buffer->size, seed, 0);
}

uint64_t buffer_word(const struct buffer *buffer, size_t offset)
{
    require(is_host(buffer));
    uint64_t word = __atomic_load_n((uint64_t *)range_of(buffer, offset, 8), __ATOMIC_ACQUIRE);
    process_order_acquire();
    return word;
}
