#pragma once

#include <gpurdma.h>

/* Checks a caller's options, of any size, and points *opts at ones of the library's size: the same, or
 * `room`. NULL stays NULL. */
int options_read(const gpurdma_client *client, const struct gpurdma_copy_opts **opts,
                 struct gpurdma_copy_opts *room);
/* CLOCK_MONOTONIC, or 0 for none. */
uint64_t deadline_after(uint64_t timeout_ms);
