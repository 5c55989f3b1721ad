/* explain: makes regions like the ones named, and prints the plan of a copy between them. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client-lib/ctl/measure.h"
#include "client-lib/ctl/verbs.h"

#define DEFAULT_SIZE (64 * MIB)
#define SPREAD 2 /* pieces lie this many of their lengths apart */

struct side {
    const char *name;
    bool written;
    uint64_t piece_bytes; /* 0 if it is contiguous */
    gpurdma_region *region;
    void *heap;
};

static bool names_gpu(const char *name, int *device)
{
    return !strncmp(name, "gpu:", 4) && parse_integer(name + 4, 0, DEVICE_MAX, device);
}

static bool names_new_memory(const char *name)
{
    int device;
    return !strcmp(name, "shared") || !strcmp(name, "malloc") || names_gpu(name, &device);
}

static uint64_t span_of(const struct side *side, uint64_t size)
{
    return side->piece_bytes ? SPREAD * size : size;
}

static int make_memory(gpurdma_client *client, struct side *side, uint64_t size, struct failure *failure)
{
    uint64_t span = span_of(side, size);
    if (!strcmp(side->name, "malloc")) {
        if (!(side->heap = malloc(span)))
            return failure_set(failure, CAUSE_NO_MEMORY, "there is not that much memory; lower --size");
        return check_call(gpurdma_register(client, side->heap, span, 0, &side->region), failure);
    }
    int device = GPURDMA_HOST;
    void *address;
    names_gpu(side->name, &device);
    return check_call(gpurdma_alloc(client, device, span, &address, &side->region), failure);
}

/* With a size of 0, the file as it is. */
static int open_existing(gpurdma_client *client, struct side *side, uint64_t size, struct failure *failure)
{
    if (gpurdma_token_regions(side->name) > 0)
        return check_call(gpurdma_attach(client, side->name, &side->region), failure);
    int fd = open(side->name, (side->written ? O_RDWR : O_RDONLY) | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (fd < 0) {
        int error = -errno;
        failure_set(
            failure, CAUSE_INVALID,
            "cannot open '%.100s': %m; name a whole token, shared, malloc, gpu:N or a file that exists",
            side->name);
        return error;
    }
    int error = gpurdma_register_file(client, fd, 0, side->written ? span_of(side, size) : 0, &side->region);
    close(fd);
    return check_call(error, failure);
}

static uint64_t common_multiple(uint64_t a, uint64_t b)
{
    uint64_t divisor = a;
    for (uint64_t rest = b, next; rest; divisor = rest, rest = next)
        next = divisor % rest;
    return a / divisor * b;
}

/* By default, as much as the tokens and files hold, in whole pieces. */
static int choose_size(const struct side sides[2], uint64_t *size, struct failure *failure)
{
    uint64_t unit = common_multiple(MAX(sides[0].piece_bytes, 1), MAX(sides[1].piece_bytes, 1));
    if (*size % unit)
        return failure_set(failure, CAUSE_INVALID,
                           "--size must be whole pieces; make it a multiple of %" PRIu64, unit);
    if (*size)
        return 0;
    uint64_t most = sides[0].region || sides[1].region ? UINT64_MAX : DEFAULT_SIZE;
    for (int i = 0; i < 2; i++) {
        struct gpurdma_region_info info = {.size = sizeof(info)};
        int error = sides[i].region ? check_call(gpurdma_query(sides[i].region, &info), failure) : 0;
        if (error)
            return error;
        if (sides[i].region)
            most = MIN(most, info.bytes / span_of(&sides[i], 1));
    }
    *size = MAX(most / unit, 1) * unit;
    return 0;
}

static struct gpurdma_layout layout_of(const struct side *side, uint64_t size)
{
    struct gpurdma_layout layout = {.size = sizeof(layout), .region = side->region, .bytes = size};
    if (side->piece_bytes) {
        layout.kind = GPURDMA_LAYOUT_STRIDED;
        layout.bytes = side->piece_bytes;
        layout.dim_count = 1;
        layout.dims[0] = (struct gpurdma_dim){size / side->piece_bytes, SPREAD * side->piece_bytes};
    }
    return layout;
}

static int explain(gpurdma_client *client, struct side sides[2], const struct options *options,
                   struct failure *failure)
{
    uint64_t size = options->size;
    int error = 0;
    for (int i = 0; i < 2 && !error; i++)
        if (!names_new_memory(sides[i].name))
            error = open_existing(client, &sides[i], size, failure);
    if (!error)
        error = choose_size(sides, &size, failure);
    for (int i = 0; i < 2 && !error; i++)
        if (!sides[i].region)
            error = make_memory(client, &sides[i], size, failure);
    if (error)
        return error;

    struct gpurdma_layout dst = layout_of(&sides[0], size), src = layout_of(&sides[1], size);
    char *text;
    if ((error = gpurdma_explain(&dst, &src, NULL, options->json ? GPURDMA_EXPLAIN_JSON : 0, &text)))
        return check_call(error, failure);
    printf("%s%s", text, options->json ? "\n" : "");
    free(text);
    return 0;
}

int verb_explain(const struct options *options, struct failure *failure)
{
    struct side sides[] = {
        {.name = options->second_operand, .written = true, .piece_bytes = options->dst_piece},
        {.name = options->operand, .piece_bytes = options->src_piece}};
    struct gpurdma_open_opts opts = {
        .size = sizeof(opts), .socket = options->socket, .job = "gpurdmactl explain"};
    gpurdma_client *client;
    int error = check_call(gpurdma_open(&opts, &client), failure);
    if (error)
        return error;
    error = explain(client, sides, options, failure);
    gpurdma_close(client);
    free(sides[0].heap);
    free(sides[1].heap);
    return error;
}
