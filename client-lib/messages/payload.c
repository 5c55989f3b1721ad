#include "client-lib/messages/payload.h"

int payload_locate(const void *address, size_t bytes, int *device)
{
    *device = GPURDMA_HOST;
    if (!bytes)
        return 0;
    if (!address)
        return fail(-EINVAL, "a buffer of %zu bytes is NULL; pass a valid one", bytes);
    if (!range_fits((uintptr_t)address, bytes, INT64_MAX))
        return fail(-ERANGE, "%zu bytes at %p overflow the address space; check the size", bytes, address);
    if (gpu_locate(address, device))
        return 0;
    return fail(-EIO, "CUDA cannot tell what memory %p is; look for an earlier CUDA error in this program",
                address);
}

static int add_segment(struct payload *payload, struct gpurdma_range buffer)
{
    struct payload one;
    int status = payload_of(&one, buffer.address, buffer.size);
    if (status < 0 || buffer.size == 0)
        return status;
    if (!range_fits(payload->bytes, buffer.size, INT64_MAX))
        return fail(-ERANGE, "the buffers' sizes overflow; check them");
    payload->bytes += buffer.size;
    payload->segments[payload->count++] = (struct segment){buffer.address, payload->bytes, one.device};
    if (payload_on_gpu(&one))
        payload->device = one.device;
    return 0;
}

int payload_of_vector(struct payload *payload, const struct gpurdma_range *buffers, size_t count)
{
    if (count && !buffers)
        return fail_null("buffers");
    if (count <= 1)
        return count ? payload_of(payload, buffers->address, buffers->size) : payload_of(payload, NULL, 0);
    if (count > GPURDMA_PIECES_MAX)
        return fail(-E2BIG, "a message can have %d buffers, not %zu; split it into several",
                    GPURDMA_PIECES_MAX, count);
    struct payload made = {.segments = malloc(count * sizeof(struct segment)), .device = GPURDMA_HOST};
    if (!made.segments)
        return fail_memory();
    for (size_t i = 0; i < count; i++) {
        int status = add_segment(&made, buffers[i]);
        if (status < 0) {
            free(made.segments);
            return fail(status, "buffer %zu: %s", i, gpurdma_last_error());
        }
    }
    *payload = made;
    return 0;
}

int payload_own(struct payload *payload)
{
    if (payload->owned || !payload->bytes)
        return 0;
    uint8_t *copy = malloc(payload->bytes);
    if (!copy)
        return fail_memory();
    payload_read(payload, 0, copy, payload->bytes);
    payload_replace(payload, copy);
    return 0;
}

void payload_replace(struct payload *payload, uint8_t *copy)
{
    payload_free(payload);
    *payload = (struct payload){payload->bytes, copy, NULL, 1, GPURDMA_HOST, true};
}

static const struct segment *segment_at(const struct payload *payload, uint64_t offset)
{
    uint32_t low = 0, high = payload->count - 1;
    while (low < high) {
        uint32_t middle = low + (high - low) / 2;
        if (payload->segments[middle].end <= offset)
            low = middle + 1;
        else
            high = middle;
    }
    return &payload->segments[low];
}

static struct portion rest_of(const struct payload *payload, const struct segment *segment, uint64_t offset)
{
    uint64_t start = segment == payload->segments ? 0 : segment[-1].end;
    return (struct portion){segment->address + (offset - start), segment->end - offset, segment->device};
}

struct portion payload_at(const struct payload *payload, uint64_t offset)
{
    if (!payload->segments)
        return (struct portion){payload->address + offset, payload->bytes - offset, payload->device};
    return rest_of(payload, segment_at(payload, offset), offset);
}

bool payload_overlaps(const struct payload *payload, uintptr_t start, uint64_t size)
{
    for (uint64_t offset = 0; offset < payload->bytes;) {
        struct portion portion = payload_at(payload, offset);
        if ((uintptr_t)portion.address < start + size && start < (uintptr_t)portion.address + portion.bytes)
            return true;
        offset += portion.bytes;
    }
    return false;
}

void payload_copy_segments(struct payload payload, uint64_t offset, void *packed, uint64_t bytes,
                           bool to_payload)
{
    if (!bytes)
        return;
    uint8_t *at = packed;
    for (const struct segment *segment = segment_at(&payload, offset); bytes; segment++) {
        struct portion portion = rest_of(&payload, segment, offset);
        uint64_t part = MIN(portion.bytes, bytes);
        memcpy(to_payload ? portion.address : at, to_payload ? at : portion.address, part);
        at += part;
        offset += part;
        bytes -= part;
    }
}
