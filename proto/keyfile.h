/* The cluster key's file: one line of "gpurdma-key-1 " and 64 hex digits. */
#pragma once

#include <stdint.h>

#include "proto/cause.h"

#define KEYFILE_KEY_BYTES 32

/* Both return 0, or a negative errno with the failure filled in. */

/* Refuses a file that others may read, or that anyone but its owner may write. */
int keyfile_read(const char *path, uint8_t key[KEYFILE_KEY_BYTES], struct failure *failure);
/* Creates the file with mode 0600 and syncs it. Never overwrites one. */
int keyfile_write(const char *path, const uint8_t key[KEYFILE_KEY_BYTES], struct failure *failure);
