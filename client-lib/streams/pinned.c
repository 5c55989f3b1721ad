#include "client-lib/streams/pinned.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "client-lib/mapping.h"
#include "proto/shm.h"

#define GATES_BYTES (GATES_MAX * sizeof(struct gpu_gate))
#define BOUNCE_BYTES_MIN (64 * KIB)

void pinned_init(struct pinned *pinned, gpurdma_client *client)
{
    pinned->client = client;
    list_init(&pinned->bounces);
}

static void unpin_and_unmap(struct gpu_pin *pin, void *address, size_t size, bool is_in_use)
{
    gpu_pin_free(pin, is_in_use);
    if (!is_in_use)
        munmap(address, size);
}

/* The bounces' regions go with the client's others. */
void pinned_free(struct pinned *pinned)
{
    for (struct stream_bounce *bounce; (bounce = list_pop(&pinned->bounces, struct stream_bounce, link));) {
        unpin_and_unmap(bounce->pin, bounce->view, bounce->size, bounce->users > 0);
        free(bounce);
    }
    if (pinned->gates)
        unpin_and_unmap(pinned->gates_pin, pinned->gates, GATES_BYTES,
                        pinned->free_count < pinned->gates_used);
}

static int pin_or_unmap(const struct gpu_stream *stream, void *address, size_t size, struct gpu_pin **pin)
{
    struct failure failure;
    if (!address || address == MAP_FAILED)
        return fail_system(errno, "map memory for a stream");
    if (gpu_pin_new(stream, address, size, pin, &failure) == 0)
        return 0;
    munmap(address, size);
    return fail_with(&failure);
}

/* Shared, so that a fork does not move the pages from under the GPU. */
static int make_gates(struct pinned *pinned, const struct gpu_stream *stream)
{
    void *gates = mmap(NULL, GATES_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    int status = pin_or_unmap(stream, gates, GATES_BYTES, &pinned->gates_pin);
    if (status == 0)
        __atomic_store_n(&pinned->gates, gates, __ATOMIC_RELEASE);
    return status;
}

int pinned_take_gate(struct pinned *pinned, const struct gpu_stream *stream, struct gpu_gate **gate)
{
    gpurdma_client *client = pinned->client;
    struct gpu_gate *gates = __atomic_load_n(&pinned->gates, __ATOMIC_ACQUIRE);
    int status = 0;
    if (!gates) {
        pthread_mutex_lock(&client->setup);
        status = pinned->gates ? 0 : make_gates(pinned, stream);
        gates = pinned->gates;
        pthread_mutex_unlock(&client->setup);
    }
    if (!gates)
        return status;
    progress_lock(&client->progress);
    if (pinned->free_count || pinned->gates_used < GATES_MAX) {
        *gate = &gates[pinned->free_count ? pinned->free_gates[--pinned->free_count] : pinned->gates_used++];
        **gate = (struct gpu_gate){.open = 1};
    } else {
        status = fail(-EAGAIN,
                      "%u requests are on streams or in graphs; let a stream catch up, or destroy a graph",
                      GATES_MAX);
    }
    progress_unlock(&client->progress);
    return status;
}

/* One that the stream has already, or else the smallest free one. A graph keeps its own, so it takes no more
 * than it needs. */
static struct stream_bounce *find_bounce(struct pinned *pinned, const struct gpu_stream *stream,
                                         uint64_t size)
{
    struct stream_bounce *best = NULL;
    list_for_each (struct stream_bounce, bounce, &pinned->bounces, link) {
        if (bounce->size < size || (stream->graph && bounce->size > size))
            continue;
        if (bounce->users && bounce->is_shared && !stream->graph && bounce->shared_by == stream->id)
            return bounce;
        if (!bounce->users && (!best || bounce->size < best->size))
            best = bounce;
    }
    return best;
}

static int make_bounce(gpurdma_client *client, const struct gpu_stream *stream, uint64_t size,
                       struct stream_bounce **bounce)
{
    struct stream_bounce *made = calloc(1, sizeof(*made));
    void *address;
    int status = made ? gpurdma_alloc(client, GPURDMA_HOST, size, &address, &made->region) : fail_memory();
    if (status == 0) {
        made->size = size;
        made->view = shm_map(made->region->mapping->fd, 0, size);
        status = pin_or_unmap(stream, made->view, size, &made->pin);
        if (status < 0)
            gpurdma_release(made->region);
    }
    if (status < 0)
        free(made);
    else
        *bounce = made;
    return status;
}

/* With the lock, which it gives up meanwhile. */
static int add_bounce(struct pinned *pinned, const struct gpu_stream *stream, uint64_t size,
                      struct stream_bounce **bounce)
{
    if (size > BOUNCE_TOTAL_MAX - pinned->bounce_bytes)
        return fail(-EDQUOT,
                    "%" PRIu64 " more bytes of bounce buffers would pass this client's %" PRIu64
                    " MiB; split the request, or copy between regions that are not staged",
                    size, BOUNCE_TOTAL_MAX / MIB);
    pinned->bounce_bytes += size;
    progress_unlock(&pinned->client->progress);
    int status = make_bounce(pinned->client, stream, size, bounce);
    progress_lock(&pinned->client->progress);
    if (status < 0)
        pinned->bounce_bytes -= size;
    else
        list_append(&pinned->bounces, &(*bounce)->link);
    return status;
}

int pinned_take_bounce(struct pinned *pinned, const struct gpu_stream *stream, uint64_t size,
                       struct stream_bounce **bounce)
{
    uint64_t rounded = BOUNCE_BYTES_MIN;
    while (rounded < size && rounded < BOUNCE_TOTAL_MAX)
        rounded *= 2;
    rounded = MAX(rounded, size);
    progress_lock(&pinned->client->progress);
    struct stream_bounce *found = find_bounce(pinned, stream, rounded);
    int status = found ? 0 : add_bounce(pinned, stream, rounded, &found);
    if (status == 0) {
        found->users++;
        found->is_shared = false;
        *bounce = found;
    }
    progress_unlock(&pinned->client->progress);
    return status;
}

void pinned_give(struct pinned *pinned, const struct gpu_gate *gate, struct stream_bounce *bounce)
{
    if (gate)
        pinned->free_gates[pinned->free_count++] = (uint16_t)(gate - pinned->gates);
    if (bounce)
        bounce->users--;
}
