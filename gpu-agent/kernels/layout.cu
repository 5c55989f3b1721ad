/* The kernels that LAYOUT_KERNELS names. */
#include "gpu-agent/kernels/pieces.cuh"
#include "gpu-agent/kernels/tiles.cuh"

static_assert(sizeof(moves) <= 4096, "drivers before CUDA 12.1 take no larger parameters");

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#define RESIDENT_BLOCKS 4 /* a multiprocessor holds only 1,024 threads */
#else
#define RESIDENT_BLOCKS 5
#endif

#define KERNEL(name, body)                                                                                   \
    extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, RESIDENT_BLOCKS)                             \
        name(const __grid_constant__ moves moves)                                                            \
    {                                                                                                        \
        body(moves.all[blockIdx.y]);                                                                         \
    }

KERNEL(copy_pieces, copy_segments)
KERNEL(copy_tiles_1, copy_tile<uint8_t>)
KERNEL(copy_tiles_2, copy_tile<uint16_t>)
KERNEL(copy_tiles_4, copy_tile<uint32_t>)
KERNEL(copy_tiles_8, copy_tile<uint64_t>)
KERNEL(copy_tiles_16, copy_tile<uint4>)
