#pragma once

#include "client-lib/requests.h"

/* With requests.lock. Describes a finished request in a caller's struct of `size` bytes. */
void completion_write(const struct requests *requests, uint32_t index, void *completion, size_t size);
