/* Registered memory of each kind. */
#pragma once

#include <gpurdma.h>

#include "proto/basics.h"
#include "proto/list.h"

enum memory {
    MEMORY_SHARED,       /* gpurdma_alloc on the host */
    MEMORY_MALLOC,       /* staged */
    MEMORY_GPU,          /* gpurdma_alloc on device 0 */
    MEMORY_GPU_INTERIOR, /* from an odd place inside a cuMemAlloc */
    MEMORY_GPU_VMM,      /* over two or more VMM chunks, from inside the first */
    MEMORY_MANAGED,
    MEMORY_KINDS
};

struct buffer {
    gpurdma_client *client;
    gpurdma_region *region; /* NULL once released */
    enum memory kind;
    uint8_t *address; /* for the CPU only if shared or malloc */
    size_t size;
    struct gpu_memory *gpu;
    struct list link;
};

const char *memory_name(enum memory kind);
/* Why there is no GPU memory, for skip_because; NULL if there is. */
const char *gpu_problem(void);

/* Filled with the seed's pattern. */
struct buffer *buffer_new(gpurdma_client *client, enum memory kind, size_t size, uint64_t seed);
/* Releases the region. Memory that gpurdma_alloc did not make stays until the cleanup. */
void buffer_release(struct buffer *buffer);
/* Releases and frees it ahead of the cleanup. */
void buffer_free(struct buffer *buffer);
/* Shares the buffer, and attaches it to the client. */
gpurdma_region *buffer_attach(gpurdma_client *client, const struct buffer *buffer, unsigned access);

/* These are complete on return, also on a GPU. */
void buffer_write(const struct buffer *buffer, size_t offset, const void *bytes, size_t size);
void buffer_read(const struct buffer *buffer, size_t offset, void *bytes, size_t size);
void buffer_fill(const struct buffer *buffer, uint64_t seed);

/* Whether the range has the seed's pattern from position on. buffer_expect fails with the first difference.
 */
bool buffer_holds(const struct buffer *buffer, size_t offset, size_t size, uint64_t seed, uint64_t position);
void buffer_expect(const struct buffer *buffer, size_t offset, size_t size, uint64_t seed, uint64_t position);
/* The whole buffer is as buffer_fill would leave it. */
void buffer_expect_all(const struct buffer *buffer, uint64_t seed);
/* An acquire load from host memory. */
uint64_t buffer_word(const struct buffer *buffer, size_t offset);

/* For client_close. */
void buffers_forget_client(const gpurdma_client *client);
