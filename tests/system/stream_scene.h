/* The scenes in which one client's streams and graphs are tested. */
#pragma once

#include "tests/system/stream_cases.h"

#ifdef HAVE_CUDA

#define SIZE (96 * KIB)
#define PAGE (SIZE / 4)
#define LAYOUT(...) (&(struct gpurdma_layout){.size = sizeof(struct gpurdma_layout), __VA_ARGS__})

enum { FIRST_SEED = 10 };

/* Managed memory is staged. */
static const struct setting ipc_here = {.near = MEMORY_GPU, .far = MEMORY_GPU},
                            ipc_there = {.two_daemons = true, .near = MEMORY_GPU_INTERIOR},
                            staged_here = {.near = MEMORY_MANAGED},
                            staged_there = {
                                .two_daemons = true, .near = MEMORY_MANAGED, .far = MEMORY_MALLOC};

static inline struct scene gpu_scene(const struct setting *setting)
{
    need_gpu();
    return scene_new(setting, SIZE);
}

static inline gpurdma_request put_on(struct lane *lane, const struct scene *scene)
{
    return scene_put(scene, ON(lane));
}

#endif
