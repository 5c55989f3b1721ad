/* Files that hold a pattern. The cleanup closes them. */
#pragma once

#include <gpurdma.h>
#include <sys/types.h>

#include "proto/basics.h"

/* Returns the path of a new file with the seed's pattern. */
const char *disk_new(uint64_t size, uint64_t seed);
int disk_open(const char *path, int flags);
void disk_fill(int fd, uint64_t size, uint64_t seed);
uint64_t disk_size(const char *path);
/* The range has the seed's pattern from position on. */
void disk_expect(const char *path, uint64_t offset, uint64_t size, uint64_t seed, uint64_t position);
/* The file is as disk_new left it. */
void disk_expect_all(const char *path, uint64_t size, uint64_t seed);
gpurdma_region *disk_register(gpurdma_client *client, int fd, uint64_t offset, uint64_t size);

/* The most that the process has had resident. */
uint64_t peak_memory(pid_t pid);
