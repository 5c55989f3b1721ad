#include "daemon/base/buffer.h"

#include <stdlib.h>
#include <string.h>

uint8_t *buffer_reserve(struct buffer *buffer, size_t size)
{
    if (buffer->bytes && buffer->capacity - buffer->tail >= size)
        return buffer->bytes + buffer->tail;

    /* Growing while more than half full keeps the cost of moving bytes linear. */
    size_t used = buffer_size(buffer);
    if (!buffer->bytes || used + size > buffer->capacity || used > buffer->capacity / 2) {
        size_t capacity = MAX(2 * used + size, MAX(buffer->capacity, 1024));
        uint8_t *bytes = realloc(buffer->bytes, capacity);
        if (!bytes)
            return NULL;
        buffer->bytes = bytes;
        buffer->capacity = capacity;
    }
    memmove(buffer->bytes, buffer_front(buffer), used);
    buffer->head = 0;
    buffer->tail = used;
    return buffer->bytes + used;
}

bool buffer_append(struct buffer *buffer, const void *bytes, size_t size)
{
    uint8_t *room = buffer_reserve(buffer, size);
    if (!room)
        return false;
    memcpy(room, bytes, size);
    buffer->tail += size;
    return true;
}

void buffer_consume(struct buffer *buffer, size_t size)
{
    buffer->head += size;
    if (buffer->head == buffer->tail)
        buffer->head = buffer->tail = 0;
}

void buffer_free(struct buffer *buffer)
{
    free(buffer->bytes);
    *buffer = (struct buffer){0};
}
