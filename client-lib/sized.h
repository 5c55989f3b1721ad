/* Structs that begin with their own size, and so may be older or newer than the library's. */
#pragma once

#include <stddef.h>

/* Checks the size field of a caller's struct, whose type has this name. */
int sized_check(const void *theirs, const char *name);
/* Copies options in. Fields that the caller lacks, or all if it is NULL, are zero. Fields that the library
 * lacks must be zero. */
int sized_read(void *ours, size_t our_size, const void *theirs, const char *name);
/* Copies a result out, with their_size as its size and zeros in the fields that the library lacks. */
void sized_write(void *theirs, size_t their_size, const void *ours, size_t our_size);
