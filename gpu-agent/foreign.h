/* Opening another process's GPU memory in the current context. A failure leaves nothing open. */
#pragma once

#include "gpu-agent/driver.h"

struct foreign {
    CUdeviceptr base;
    uint64_t size;
};

/* cuIpcCloseMemHandle undoes it. */
CUresult foreign_open_legacy(const struct cuda_driver *cuda, const void *handle, size_t handle_bytes,
                             struct foreign *opened);
/* Maps the chunks back to back, for the device with this ordinal. The descriptors stay open. */
CUresult foreign_map_chunks(const struct cuda_driver *cuda, const uint64_t *sizes, const int *fds,
                            size_t count, int ordinal, struct foreign *opened);
CUresult foreign_unmap_chunks(const struct cuda_driver *cuda, struct foreign opened, const uint64_t *sizes,
                              size_t count);
/* Lets a device read and write VMM memory. */
CUresult foreign_allow(const struct cuda_driver *cuda, struct foreign opened, int ordinal);
