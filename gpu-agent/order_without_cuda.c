/* order.h for a build without the CUDA Toolkit. No stream is ever identified, so the rest is never called. */
#include "gpu-agent/order.h"

// NOLINTBEGIN(misc-unused-parameters)
#pragma GCC diagnostic ignored "-Wunused-parameter"

static int refuse(struct failure *failure)
{
    return failure_set(failure, CAUSE_NO_PATH,
                       "this libgpurdma was built without CUDA, so it cannot use a stream; install the CUDA "
                       "Toolkit and build again");
}

int gpu_stream_identify(void *handle, struct gpu_stream *stream, struct failure *failure)
{
    return refuse(failure);
}

int gpu_pin_new(const struct gpu_stream *stream, void *address, size_t size, struct gpu_pin **pin,
                struct failure *failure)
{
    return refuse(failure);
}

void gpu_pin_free(struct gpu_pin *pin, bool for_good)
{
}

int gpu_hold_begin(const struct gpu_hold *hold, struct failure *failure)
{
    return refuse(failure);
}

int gpu_hold_end(const struct gpu_hold *hold, struct failure *failure)
{
    return refuse(failure);
}

int gpu_context_check(void *context, struct failure *failure)
{
    return refuse(failure);
}
// NOLINTEND(misc-unused-parameters)
