#include "tests/support/client.h"

#include <errno.h>

#include "tests/support/buffer.h"
#include "tests/support/check.h"
#include "tests/support/cleanup.h"

static void close_client(void *client)
{
    buffers_forget_client(client);
    gpurdma_close(client);
}

gpurdma_client *client_open_socket(const char *socket)
{
    gpurdma_client *client;
    must(gpurdma_open(&(struct gpurdma_open_opts){.size = sizeof(struct gpurdma_open_opts), .socket = socket},
                      &client));
    return cleanup_add(close_client, client);
}

gpurdma_client *client_open(const struct daemon *daemon)
{
    return client_open_socket(daemon->socket);
}

void client_close(gpurdma_client *client)
{
    cleanup_now(client);
}

const char *share(gpurdma_region *region, unsigned access)
{
    char *token = scoped_alloc(GPURDMA_TOKEN_MAX);
    must(gpurdma_share(region, access, token));
    return token;
}

gpurdma_region *attach(gpurdma_client *client, const char *token)
{
    gpurdma_region *region;
    must(gpurdma_attach(client, token, &region));
    return region;
}

struct gpurdma_region_info region_info(gpurdma_region *region)
{
    struct gpurdma_region_info info = {.size = sizeof(info)};
    must(gpurdma_query(region, &info));
    return info;
}

struct gpurdma_completion completion_of(gpurdma_client *client, gpurdma_request request)
{
    struct gpurdma_completion completion = {.size = sizeof(completion)};
    int result = gpurdma_wait_completion(client, request, PATIENCE_MS, &completion);
    if (result == -EINPROGRESS)
        fail_because("request %lu has not ended after %d ms", request, PATIENCE_MS);
    if (completion.request != request || completion.status != result)
        fail_because("waiting for request %lu gave %d, and the completion of %lu with status %d: %s", request,
                     result, completion.request, completion.status, gpurdma_last_error());
    return completion;
}

int result_of(gpurdma_client *client, gpurdma_request request)
{
    return completion_of(client, request).status;
}

gpurdma_request copy_start(gpurdma_region *dst, uint64_t dst_offset, gpurdma_region *src, uint64_t src_offset,
                           uint64_t size, const struct gpurdma_copy_opts *opts)
{
    gpurdma_request request;
    must(gpurdma_copy(dst, dst_offset, src, src_offset, size, opts, &request));
    return request;
}

int copy_now(gpurdma_client *client, gpurdma_region *dst, uint64_t dst_offset, gpurdma_region *src,
             uint64_t src_offset, uint64_t size, const struct gpurdma_copy_opts *opts)
{
    gpurdma_request request;
    return gpurdma_copy(dst, dst_offset, src, src_offset, size, opts, &request) ?: result_of(client, request);
}

int fetch_add_now(gpurdma_client *client, gpurdma_region *region, uint64_t offset, uint64_t addend,
                  uint64_t *previous)
{
    gpurdma_request request;
    return gpurdma_fetch_add(region, offset, addend, previous, NULL, &request) ?: result_of(client, request);
}

const char *path_text(const struct gpurdma_completion *completion)
{
    const char *text = "";
    for (size_t i = 0; i < GPURDMA_HOPS_MAX && completion->path[i]; i++)
        text = scoped_text("%s%s%s", text, i ? " " : "", gpurdma_channel_name(completion->path[i]));
    return text;
}

unsigned path_channels(const struct gpurdma_completion *completion)
{
    unsigned channels = 0;
    for (size_t i = 0; i < GPURDMA_HOPS_MAX; i++)
        channels |= completion->path[i];
    return channels;
}
