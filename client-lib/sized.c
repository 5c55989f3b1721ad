#include "client-lib/sized.h"

#include <string.h>

#include "client-lib/error.h"
#include "proto/basics.h"

#define SIZED_MAX 4096 /* more is an uninitialised field, not a newer struct */

int sized_check(const void *theirs, const char *name)
{
    size_t size = *(const size_t *)theirs;
    if (size < sizeof(size_t) || size > SIZED_MAX)
        return fail(-EINVAL, "the size field of struct %s is %zu; set it to sizeof(struct %s)", name, size,
                    name);
    return 0;
}

int sized_read(void *ours, size_t our_size, const void *theirs, const char *name)
{
    memset(ours, 0, our_size);
    if (!theirs)
        return 0;
    int status = sized_check(theirs, name);
    if (status < 0)
        return status;
    size_t their_size = *(const size_t *)theirs;
    for (size_t i = our_size; i < their_size; i++)
        if (((const uint8_t *)theirs)[i])
            return fail(-EINVAL,
                        "byte %zu of struct %s sets an option that libgpurdma %s lacks; zero it, or upgrade "
                        "the library",
                        i, name, GPURDMA_VERSION);
    memcpy(ours, theirs, MIN(our_size, their_size));
    return 0;
}

void sized_write(void *theirs, size_t their_size, const void *ours, size_t our_size)
{
    memcpy(theirs, ours, MIN(our_size, their_size));
    if (their_size > our_size)
        memset((uint8_t *)theirs + our_size, 0, their_size - our_size);
    memcpy(theirs, &their_size, sizeof(their_size));
}
