/* The kernels, compiled, for cuModuleLoadData. Each image is NULL if the build had no nvcc. */
#pragma once

extern const void *const layout_kernels_image; /* the agent's */
extern const void *const reduce_kernels_image; /* the library's */
