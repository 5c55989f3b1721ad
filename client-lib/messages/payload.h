/* A caller's buffers as one run of bytes. */
#pragma once

#include <gpurdma.h>
#include <stdlib.h>
#include <string.h>

#include "client-lib/error.h"
#include "gpu-agent/locate.h"

struct segment {
    uint8_t *address;
    uint64_t end; /* in the run */
    int device;   /* GPURDMA_HOST or an ordinal */
};

struct payload {
    uint64_t bytes;
    uint8_t *address;         /* if it is one buffer */
    struct segment *segments; /* else these, none of them empty */
    uint32_t count;
    int16_t device; /* of the one buffer, or of any segment that is on a GPU */
    bool owned;     /* address is a copy, which goes with the payload */
};

/* A part of one buffer. */
struct portion {
    uint8_t *address;
    uint64_t bytes;
    int device;
};

int payload_locate(const void *address, size_t bytes, int *device);

static inline struct payload payload_in_host(const void *address, size_t bytes)
{
    return (struct payload){bytes, (uint8_t *)address, NULL, 1, GPURDMA_HOST, false};
}

/* These find out what memory the buffers are, and set the last error on failure. */
static inline int payload_of(struct payload *payload, const void *address, size_t bytes)
{
    int device = GPURDMA_HOST;
    if (unlikely(bytes > INT32_MAX || !is_plainly_host_memory(address))) {
        int found, status = payload_locate(address, bytes, &found);
        if (status < 0)
            return status;
        device = found;
    }
    *payload = payload_in_host(address, bytes);
    payload->device = (int16_t)device;
    return 0;
}

int payload_of_vector(struct payload *payload, const struct gpurdma_range *buffers, size_t count);
/* Puts a copy in the place of host buffers. */
int payload_own(struct payload *payload);
/* The same for any buffers, with a copy that the caller has made with malloc. */
void payload_replace(struct payload *payload, uint8_t *copy);

static inline void payload_free(const struct payload *payload)
{
    if (unlikely(payload->segments))
        free(payload->segments);
    if (unlikely(payload->owned))
        free(payload->address);
}

static inline bool payload_on_gpu(const struct payload *payload)
{
    return payload->device != GPURDMA_HOST;
}

/* From this offset, which is within the payload, to the end of its buffer. */
struct portion payload_at(const struct payload *payload, uint64_t offset);

bool payload_overlaps(const struct payload *payload, uintptr_t start, uint64_t size);

void payload_copy_segments(struct payload payload, uint64_t offset, void *packed, uint64_t bytes,
                           bool to_payload);

static inline void copy_bytes(void *to, const void *from, uint64_t bytes)
{
    if (bytes == sizeof(uint64_t))
        memcpy(to, from, sizeof(uint64_t));
    else if (bytes)
        memcpy(to, from, bytes);
}

/* For host memory only. */
static inline void payload_read(const struct payload *payload, uint64_t offset, void *to, uint64_t bytes)
{
    if (unlikely(payload->segments))
        payload_copy_segments(*payload, offset, to, bytes, false);
    else if (bytes)
        copy_bytes(to, payload->address + offset, bytes);
}

static inline void payload_write(const struct payload *payload, uint64_t offset, const void *from,
                                 uint64_t bytes)
{
    if (unlikely(payload->segments))
        payload_copy_segments(*payload, offset, (void *)from, bytes, true);
    else if (bytes)
        copy_bytes(payload->address + offset, from, bytes);
}
