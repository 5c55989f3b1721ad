#include "gpu-agent/kernels/image.h"

#include <stddef.h>

#ifdef LAYOUT_FATBIN
__asm__(".pushsection .rodata\n"
        ".balign 16\n"
        "layout_fatbin: .incbin \"" LAYOUT_FATBIN "\"\n"
        ".popsection");
extern const char layout_fatbin[] __attribute__((visibility("hidden")));
const void *const layout_kernels_image = layout_fatbin;
#else
const void *const layout_kernels_image = NULL;
#endif
