#pragma once

#include "client-lib/requests.h"

/* With requests.lock. Describes a finished request in a caller's struct of `size` bytes. */
void completion_write(const struct requests *requests, uint32_t index, void *completion, size_t size);
/* With requests.lock. Retires up to capacity of a queue's finished requests into an array of such structs. */
size_t completions_take(struct requests *requests, unsigned queue, void *completions, size_t size,
                        size_t capacity);
