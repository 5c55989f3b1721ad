/* Memory and wake-ups shared between processes. */
#pragma once

#include "proto/basics.h"

/* Returns a memfd of size bytes, sealed against resizing, or a negative errno. */
int shm_create(const char *name, uint64_t size);
/* Whether an untrusted descriptor is a memfd that has this range and can never lose it. */
bool shm_is_safe(int fd, uint64_t offset, uint64_t size);
/* Maps a range at a page-aligned offset, placed so that huge pages can back it. A forked child does not
 * inherit it. Returns NULL with errno set on failure; undo with munmap. */
void *shm_map(int fd, uint64_t offset, uint64_t size);
/* Gives a mapping its memory now, in huge pages where the kernel has them. Returns 0 or a negative errno. */
int shm_commit(void *address, uint64_t size);

/* Sleeps while *word is expected, for at most timeout_ns (UINT64_MAX: no limit). May return early. */
void futex_wait(uint32_t *word, uint32_t expected, uint64_t timeout_ns);
void futex_wake_all(uint32_t *word);

/* Fills the buffer from the kernel's generator. */
void random_fill(void *buffer, size_t size);
