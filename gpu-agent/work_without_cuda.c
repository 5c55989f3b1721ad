/* work.h for a build without the CUDA Toolkit. No pointer is a GPU's, so no queue ever exists. */
#include "gpu-agent/work.h"

// NOLINTBEGIN(readability-non-const-parameter,misc-unused-parameters)
#pragma GCC diagnostic ignored "-Wunused-parameter"

static int refuse(struct failure *failure)
{
    return failure_set(failure, CAUSE_NO_PATH,
                       "this libgpurdma was built without CUDA; install the CUDA Toolkit and build again");
}

int gpu_pointer_query(const void *address, struct gpu_pointer *pointer, struct failure *failure)
{
    *pointer = (struct gpu_pointer){0};
    return 0;
}

int gpu_work_new(const struct gpu_pointer *pointer, struct gpu_work **work, struct failure *failure)
{
    return refuse(failure);
}

void gpu_work_free(struct gpu_work *work)
{
}

int gpu_work_check_kernels(const struct gpu_work *work, struct failure *failure)
{
    return refuse(failure);
}

bool gpu_work_serves(const struct gpu_work *work, const struct gpu_pointer *pointer)
{
    return false;
}

unsigned gpu_work_room(struct gpu_work *work)
{
    return 0;
}

int gpu_work_reduce(struct gpu_work *work, const struct reduction *reduction, struct failure *failure)
{
    return refuse(failure);
}

int gpu_work_copy(struct gpu_work *work, void *dst, const void *src, size_t size, struct failure *failure)
{
    return refuse(failure);
}

int gpu_work_mark(struct gpu_work *work, uint64_t *mark, struct failure *failure)
{
    return refuse(failure);
}

int gpu_work_reached(struct gpu_work *work, uint64_t mark, struct failure *failure)
{
    return refuse(failure);
}

int gpu_work_alloc(struct gpu_work *work, size_t size, void **scratch, struct failure *failure)
{
    return refuse(failure);
}

void gpu_work_free_scratch(struct gpu_work *work, void *scratch)
{
}

int gpu_work_pin(struct gpu_work *work, void *host, size_t size, void **device_address,
                 struct failure *failure)
{
    return refuse(failure);
}

void gpu_work_unpin(struct gpu_work *work, void *host)
{
}

int gpu_export_make(void *address, size_t size, struct gpu_export *export, int *fds, struct failure *failure)
{
    return refuse(failure);
}

int gpu_import_open(struct gpu_work *work, const struct gpu_export *export, const int *fds,
                    struct gpu_import **import, void **base, struct failure *failure)
{
    return refuse(failure);
}

void gpu_import_close(struct gpu_import *import)
{
}
// NOLINTEND(readability-non-const-parameter,misc-unused-parameters)
