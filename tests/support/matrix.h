/* Puts and gets of odd sizes at odd offsets, whole and in scattered pages. Each is compared byte by byte,
 * with the bytes around it. */
#pragma once

#include "tests/support/buffer.h"

struct matrix {
    struct buffer *near; /* its client makes the requests */
    struct buffer *far;  /* of any client in this process; attached, unless it is the same client's */
    const struct gpurdma_copy_opts *opts;
    size_t size_cap;                 /* of one copy; 0 is what the buffers hold, which is at least 16 KiB */
    const char *put_path, *get_path; /* as path_text gives them; NULL takes any */
    unsigned uses, avoids;           /* GPURDMA_CHANNEL_* that every path has, and that none has */
};

/* Returns the bytes that it put, which are as many as it got. Both buffers are overwritten. */
uint64_t check_copies(const struct matrix *matrix);
