/* A growing queue of bytes. Zero it to begin. */
#pragma once

#include "proto/basics.h"

struct buffer {
    uint8_t *bytes;
    size_t head, tail, capacity;
};

static inline size_t buffer_size(const struct buffer *buffer)
{
    return buffer->tail - buffer->head;
}

static inline uint8_t *buffer_front(const struct buffer *buffer)
{
    return buffer->bytes + buffer->head;
}

/* Returns room for size bytes at the end, to be claimed by advancing tail, or NULL. It may move the bytes. */
uint8_t *buffer_reserve(struct buffer *buffer, size_t size);
bool buffer_append(struct buffer *buffer, const void *bytes, size_t size);
void buffer_consume(struct buffer *buffer, size_t size);
void buffer_free(struct buffer *buffer);
