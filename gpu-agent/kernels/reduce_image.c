#include <stddef.h>

#include "gpu-agent/kernels/embed.h"
#include "gpu-agent/kernels/image.h"

#ifdef FATBIN
EMBED_FATBIN(reduce_kernels_image, FATBIN);
#else
const void *const reduce_kernels_image = NULL;
#endif
