#include "tests/support/matrix.h"

#include <string.h>

#include "tests/support/check.h"
#include "tests/support/cleanup.h"
#include "tests/support/client.h"
#include "tests/support/pattern.h"

#define GUARD 4096 /* bytes compared on either side of a copy */
#define PAGES_MAX 3000

/* A buffer as the requester sees it, and what it should hold. */
struct side {
    const struct buffer *buffer;
    gpurdma_region *region;
    uint8_t *model;
};

struct direction {
    const struct matrix *matrix;
    const char *name, *path;
    struct side dst, src;
    size_t room; /* that both buffers have */
    size_t cap;
    uint64_t random;
    uint8_t *found;
};

static void renew(struct direction *way, const struct side *side, size_t offset, size_t size)
{
    pattern_fill(side->model + offset, size, random_next(&way->random), 0);
    buffer_write(side->buffer, offset, side->model + offset, size);
}

static void compare(const struct direction *way, const struct side *side, size_t offset, size_t size,
                    const char *what)
{
    size_t begin = offset - MIN(offset, GUARD), end = MIN(offset + size + GUARD, side->buffer->size);
    buffer_read(side->buffer, begin, way->found, end - begin);
    if (memcmp(way->found, side->model + begin, end - begin) == 0)
        return;
    size_t at = begin;
    while (way->found[at - begin] == side->model[at])
        at++;
    fail_because("%s: byte %zu of the %s is %#x, not %#x", what, at,
                 side == &way->dst ? "destination" : "source", way->found[at - begin], side->model[at]);
}

static void finish(const struct direction *way, gpurdma_request request, uint64_t size, const char *what)
{
    const struct matrix *matrix = way->matrix;
    struct gpurdma_completion done = completion_of(matrix->near->client, request);
    if (done.status != 0 || done.bytes != size)
        fail_because("%s: status %d after %lu bytes: %s", what, done.status, done.bytes, done.cause);
    unsigned channels = path_channels(&done);
    if ((way->path && strcmp(path_text(&done), way->path) != 0) ||
        (channels & matrix->uses) != matrix->uses || channels & matrix->avoids)
        fail_because("%s: the path is \"%s\"; expected \"%s\", with channels %#x and without %#x", what,
                     path_text(&done), way->path ?: "any", matrix->uses, matrix->avoids);
}

static const char *describe(const struct direction *way, const char *particulars)
{
    return scoped_text("%s from %s to %s memory, %s", way->name, memory_name(way->src.buffer->kind),
                       memory_name(way->dst.buffer->kind), particulars);
}

static uint64_t check_range(struct direction *way, size_t to, size_t from, size_t size)
{
    const char *what = describe(way, scoped_text("%zu bytes from %zu to %zu", size, from, to));
    renew(way, &way->src, from, size);
    finish(way, copy_start(way->dst.region, to, way->src.region, from, size, way->matrix->opts), size, what);
    memcpy(way->dst.model + to, way->src.model + from, size);
    compare(way, &way->dst, to, size, what);
    return size;
}

static size_t odd_offset(struct direction *way, size_t size)
{
    size_t last = way->room - size;
    return MIN(random_next(&way->random) % (last + 1) | 1, last);
}

static uint64_t check_ranges(struct direction *way)
{
    static const size_t sizes[] = {1,    7,    8,     61,     257,     4095,
                                   4096, 4099, 65537, 300007, MIB + 1, 4 * MIB + 4097};
    uint64_t moved = 0;
    for (size_t i = 0; i < ARRAY_SIZE(sizes) && sizes[i] <= way->cap; i++) {
        size_t to = odd_offset(way, sizes[i]), from = odd_offset(way, sizes[i]);
        moved += check_range(way, to, from, sizes[i]);
    }
    moved += check_range(way, way->dst.buffer->size - 3, way->src.buffer->size - 3, 3);
    return moved + check_range(way, 0, 0, way->cap);
}

static uint64_t check_pages(struct direction *way, size_t page, size_t stride)
{
    size_t slots = way->room / stride, count = MIN(MIN(slots * 2 / 3, way->cap / page), PAGES_MAX);
    if (!count)
        return 0;
    const char *what = describe(way, scoped_text("%zu pages of %zu bytes", count, page));
    uint64_t *to = scoped_alloc(count * sizeof(*to)), *from = scoped_alloc(count * sizeof(*from));
    random_offsets(to, count, slots, stride, random_next(&way->random));
    random_offsets(from, count, slots, stride, random_next(&way->random));
    renew(way, &way->src, 0, way->room);
    for (size_t i = 0; i < count; i++)
        memcpy(way->dst.model + to[i], way->src.model + from[i], page);
    gpurdma_request request;
    must(gpurdma_copy_pages(way->dst.region, to, way->src.region, from, count, page, way->matrix->opts,
                            &request));
    memset(to, 0xff, count * sizeof(*to)); /* the arrays are the caller's again */
    memset(from, 0xff, count * sizeof(*from));
    finish(way, request, count * page, what);
    compare(way, &way->dst, 0, way->room, what);
    return count * page;
}

static uint64_t check_direction(struct direction *way)
{
    const struct buffer *dst = way->dst.buffer, *src = way->src.buffer;
    way->room = MIN(dst->size, src->size);
    way->cap = MIN(way->matrix->size_cap ?: way->room, way->room);
    way->found = scoped_alloc(MAX(dst->size, src->size));
    require(way->room >= 16 * KIB);
    renew(way, &way->dst, 0, dst->size);
    renew(way, &way->src, 0, src->size);
    uint64_t moved = check_ranges(way);
    moved += check_pages(way, 4096, 4096);
    moved += check_pages(way, 333, 401);
    moved += check_pages(way, 70001, 70003);
    compare(way, &way->dst, 0, dst->size, describe(way, "at the end"));
    compare(way, &way->src, 0, src->size, describe(way, "at the end"));
    return moved;
}

uint64_t check_copies(const struct matrix *matrix)
{
    uint64_t mark = cleanup_mark();
    struct side near = {matrix->near, matrix->near->region, scoped_alloc(matrix->near->size)};
    struct side far = {matrix->far, matrix->far->region, scoped_alloc(matrix->far->size)};
    if (matrix->far->client != matrix->near->client)
        far.region = buffer_attach(matrix->near->client, matrix->far, READ_WRITE);
    struct direction put = {matrix, "put", matrix->put_path, .dst = far, .src = near, .random = 1};
    struct direction get = {matrix, "get", matrix->get_path, .dst = near, .src = far, .random = 2};
    uint64_t moved = check_direction(&put);
    check_direction(&get);
    if (far.region != matrix->far->region)
        must(gpurdma_release(far.region));
    cleanup_to(mark);
    return moved;
}
