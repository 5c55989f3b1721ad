#include "client-lib/streams/courier.h"

#include <stdlib.h>

#include "client-lib/streams/streams.h"

struct trip {
    struct sequel sequel;
    struct gpurdma_range gpu;
    bool to_gpu, submitted;
    enum shuttle_state state;
};

struct courier {
    gpurdma_region *slots;
    struct trip trips[SHUTTLE_SLOTS];
};

struct courier *courier_new(gpurdma_client *client)
{
    struct courier *courier = calloc(1, sizeof(*courier));
    void *address;
    if (courier && gpurdma_alloc(client, GPURDMA_HOST, SHUTTLE_SLOTS * SHUTTLE_SLOT_BYTES, &address,
                                 &courier->slots) == 0)
        return courier;
    free(courier);
    return NULL;
}

void courier_free(struct courier *courier)
{
    if (courier)
        gpurdma_release(courier->slots);
    free(courier);
}

void *courier_slot(struct courier *courier, unsigned slot)
{
    return (uint8_t *)courier->slots->address + slot * SHUTTLE_SLOT_BYTES;
}

static void end_trip(struct sequel *sequel, const struct gpurdma_completion *completion)
{
    container_of(sequel, struct trip, sequel)->state = completion->status ? SHUTTLE_FAILED : SHUTTLE_DONE;
}

/* If there is no room for the request, the next check tries again. */
static void submit(struct courier *courier, unsigned slot)
{
    struct trip *trip = &courier->trips[slot];
    gpurdma_region *host = courier->slots, *gpu = streams_region_in_place(host->client, trip->gpu);
    int status = -ECANCELED;
    if (gpu) {
        struct gpurdma_copy_opts opts = progress_opts(&host->client->progress, &trip->sequel);
        uint64_t in_gpu = (uintptr_t)trip->gpu.address - gpu->base, in_host = slot * SHUTTLE_SLOT_BYTES;
        gpurdma_request request;
        status = trip->to_gpu ? gpurdma_copy(gpu, in_gpu, host, in_host, trip->gpu.size, &opts, &request)
                              : gpurdma_copy(host, in_host, gpu, in_gpu, trip->gpu.size, &opts, &request);
    }
    trip->submitted = status != -EAGAIN;
    if (status < 0 && trip->submitted)
        trip->state = SHUTTLE_FAILED;
}

void courier_start(struct courier *courier, unsigned slot, void *gpu, size_t bytes, bool to_gpu)
{
    courier->trips[slot] = (struct trip){
        .sequel.done = end_trip, .gpu = {gpu, bytes}, .to_gpu = to_gpu, .state = SHUTTLE_RUNNING};
    submit(courier, slot);
}

enum shuttle_state courier_check(struct courier *courier, unsigned slot)
{
    if (!courier->trips[slot].submitted)
        submit(courier, slot);
    return courier->trips[slot].state;
}
