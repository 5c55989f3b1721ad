/* The cluster key's file: a line of "gpurdma-key-1 " and 64 hex digits. While the key is being changed, the
 * next key follows as "gpurdma-next-1", or the former as another "gpurdma-key-1". From then on a line of
 * "gpurdma-cluster-1 " and 16 hex digits keeps the id that the first key gave the cluster. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "proto/cause.h"

#define KEYFILE_KEY_BYTES 32
#define KEYFILE_KEYS_MAX 4

struct keyfile {
    uint64_t cluster; /* 0 if it has no such line */
    unsigned count;
    bool has_next;                                     /* the last key has not been in use yet */
    uint8_t keys[KEYFILE_KEYS_MAX][KEYFILE_KEY_BYTES]; /* the one in use, and those that are accepted too */
};

/* These return 0, or a negative errno with the failure filled in. */

/* Refuses a file that others may read, or that anyone but its owner may write. */
int keyfile_load(const char *path, struct keyfile *file, struct failure *failure);
/* The same, for the key in use. */
int keyfile_read(const char *path, uint8_t key[KEYFILE_KEY_BYTES], struct failure *failure);
/* Creates the file with mode 0600 and syncs it. Never overwrites one. */
int keyfile_write(const char *path, const uint8_t key[KEYFILE_KEY_BYTES], struct failure *failure);
/* Replaces a file in one step, and keeps its owner and mode. */
int keyfile_replace(const char *path, const struct keyfile *file, struct failure *failure);

/* keyfile_cluster.c, which needs libcrypto. The id in tokens; 0 if OpenSSL fails. */
uint64_t keyfile_cluster(const struct keyfile *file);
