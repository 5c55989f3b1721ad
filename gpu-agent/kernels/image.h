/* The layout kernels, compiled, for cuModuleLoadData. */
#pragma once

/* NULL if the build had no nvcc. */
extern const void *const layout_kernels_image;
