/* The CUDA side of buffer.h, on device 0. Without the CUDA Toolkit these fail. */
#pragma once

#include "tests/support/buffer.h"

/* For the kinds that gpurdma_alloc does not make. */
struct gpu_memory *gpu_memory_new(enum memory kind, size_t size, uint8_t **address);
void gpu_memory_delete(struct gpu_memory *memory);

/* Either side may be host or GPU memory. Complete on return. */
void gpu_memory_copy(void *dst, const void *src, size_t size);

/* Make device 0's primary context current, and restore the previous one. */
void gpu_enter(void);
void gpu_leave(void);

#define must_cuda(call) must_cuda_at(__FILE__, __LINE__, #call, (int)(call))
void must_cuda_at(const char *file, int line, const char *call, int result);
