/* Copies whose stores bypass the cache. Private to this folder. */
#pragma once

#include "proto/basics.h"

/* Like memmove. The stores are ordered with later ones only after stream_fence. */
void stream_copy(char *dst, const char *src, size_t size);
void stream_fence(void);
