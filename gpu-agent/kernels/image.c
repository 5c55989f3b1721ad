#include <stddef.h>

#include "gpu-agent/kernels/embed.h"
#include "gpu-agent/kernels/image.h"

#ifdef FATBIN
EMBED_FATBIN(layout_kernels_image, FATBIN);
#else
const void *const layout_kernels_image = NULL;
#endif
