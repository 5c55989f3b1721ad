/* Clients in this process, and requests that are waited for. */
#pragma once

#include <gpurdma.h>

#include "tests/support/daemon.h"

#define READ_WRITE (GPURDMA_READ | GPURDMA_WRITE)
#define OPTS(...) (&(struct gpurdma_copy_opts){.size = sizeof(struct gpurdma_copy_opts), __VA_ARGS__})

gpurdma_client *client_open(const struct daemon *daemon);
gpurdma_client *client_open_socket(const char *socket);
/* Closes it ahead of the cleanup. Its buffers lose their regions. */
void client_close(gpurdma_client *client);

const char *share(gpurdma_region *region, unsigned access);
gpurdma_region *attach(gpurdma_client *client, const char *token);
struct gpurdma_region_info region_info(gpurdma_region *region);

/* These wait for the request, and fail if it does not end. */
struct gpurdma_completion completion_of(gpurdma_client *client, gpurdma_request request);
int result_of(gpurdma_client *client, gpurdma_request request);

/* Submits a copy, which must be accepted. */
gpurdma_request copy_start(gpurdma_region *dst, uint64_t dst_offset, gpurdma_region *src, uint64_t src_offset,
                           uint64_t size, const struct gpurdma_copy_opts *opts);
/* These submit and wait, and return the error of whichever step failed. */
int copy_now(gpurdma_client *client, gpurdma_region *dst, uint64_t dst_offset, gpurdma_region *src,
             uint64_t src_offset, uint64_t size, const struct gpurdma_copy_opts *opts);
int fetch_add_now(gpurdma_client *client, gpurdma_region *region, uint64_t offset, uint64_t addend,
                  uint64_t *previous);

/* The hops, as "gpu tcp gpu", and as GPURDMA_CHANNEL_* bits. */
const char *path_text(const struct gpurdma_completion *completion);
unsigned path_channels(const struct gpurdma_completion *completion);
