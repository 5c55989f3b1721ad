#include "daemon/engine/side.h"

#include <assert.h>
#include <unistd.h>

#include "daemon/control/client.h"
#include "daemon/memory/bounds.h"

#define LAYOUT_SLACK 4096U /* for headers, dimensions and fields */
/* The layouts of sections and fan-outs are read when their request arrives, so queued ones add up. */
#define CLIENT_LAYOUT_BYTES_MAX (1024 * MIB)

struct blob *blob_new(struct client *client, size_t bytes)
{
    struct blob *blob = malloc(sizeof(*blob) + bytes);
    if (!blob)
        return NULL;
    *blob = (struct blob){1, client, bytes};
    client->layout_bytes += bytes;
    return blob;
}

void blob_unref(struct blob *blob)
{
    if (!blob || --blob->refs)
        return;
    blob->client->layout_bytes -= blob->bytes;
    free(blob);
}

static struct handle *count_request(struct handle *handle)
{
    handle->requests++;
    return handle_ref(handle);
}

void side_take(struct side *side, struct handle *handle, struct extent extent, struct blob *blob)
{
    *side = (struct side){.handle = count_request(handle), .extent = extent, .blob = blob};
    if (blob)
        blob->refs++;
}

/* No entry is empty, so more of them than bytes would only serve to take the daemon's memory. */
static enum cause read_arena(struct side *side, struct client *client, uint64_t at, uint32_t bytes,
                             uint64_t size, size_t entry_bytes)
{
    if (bytes > LAYOUT_SLACK + LAYOUT_ENTRIES_MAX * entry_bytes)
        return CAUSE_TOO_BIG;
    if (bytes % sizeof(uint64_t) || bytes > LAYOUT_SLACK + MIN(size, LAYOUT_ENTRIES_MAX) * entry_bytes)
        return CAUSE_INVALID;
    if (client->layout_bytes + bytes > CLIENT_LAYOUT_BYTES_MAX)
        return CAUSE_QUOTA;
    if (!(side->blob = blob_new(client, bytes)))
        return CAUSE_NO_MEMORY;
    return pread(client->intake.arena, side->blob->words, bytes, (off_t)at) == bytes ? CAUSE_NONE
                                                                                     : CAUSE_INVALID;
}

enum cause side_fetch_layout(struct side *side, struct client *client, uint32_t bytes, uint64_t size)
{
    enum cause cause = read_arena(side, client, side->extent.position, bytes, size, 2 * sizeof(uint64_t));
    if (!cause)
        cause = extent_decode(side->blob->words, bytes, size, side->region->size, &side->extent);
    return cause ? cause : bounds_check(handle_bounds(side->handle), side->extent, size);
}

static bool sections_are_sound(const struct sections *sections, uint64_t size)
{
    uint64_t begin = 0;
    for (uint32_t i = 0; i < sections->count; i++) {
        uint64_t end = sections->entries[i].end;
        if (end <= begin || (sections->repeat && end - begin != sections->entries[0].end))
            return false;
        begin = end;
    }
    return begin == size;
}

static enum cause take_handles(struct side *side, struct client *client, const struct sections *sections)
{
    size_t most = MIN(sections->count, client->handles.capacity);
    struct spanned *spanned = malloc(sizeof(*spanned) + most * sizeof(void *));
    if (!spanned)
        return CAUSE_NO_MEMORY;
    *spanned = (struct spanned){client, sections, 0};
    side->spanned = spanned;

    uint64_t walk = ++client->handles.walks;
    for (uint32_t i = 0; i < sections->count; i++) {
        struct handle *handle = handle_find(&client->handles, sections->entries[i].handle);
        if (!handle)
            return CAUSE_INVALID;
        if (handle->seen_in_walk != walk)
            spanned->handles[spanned->handle_count++] = count_request(handle);
        handle->seen_in_walk = walk;
    }
    side->handle = spanned->handles[0];
    return CAUSE_NONE;
}

enum cause side_take_sections(struct side *side, struct client *client, uint64_t at, uint32_t bytes,
                              uint64_t size)
{
    if (bytes < sizeof(struct sections))
        return CAUSE_INVALID;
    enum cause cause =
        read_arena(side, client, at, bytes, size, sizeof(struct section) + 2 * sizeof(uint64_t));
    if (cause)
        return cause;
    const struct sections *sections = (const struct sections *)side->blob->words;
    size_t table = sizeof(*sections) + (size_t)sections->count * sizeof(struct section);
    if (!sections->count || table > bytes || !sections_are_sound(sections, size))
        return CAUSE_INVALID;
    cause = extent_decode((const uint8_t *)sections + table, bytes - table,
                          sections->repeat ? sections->entries[0].end : size, INT64_MAX, &side->extent);
    return cause ? cause : take_handles(side, client, sections);
}

void side_end_request(struct node *node, struct side *side)
{
    struct handle *const *handles;
    for (uint32_t i = side_handles(side, &handles); i-- > 0;)
        if (--handles[i]->requests == 0 && handles[i]->failure)
            engine_changed(node);
}

void side_free(struct side *side)
{
    struct handle *const *handles;
    for (uint32_t i = side_handles(side, &handles); i-- > 0;)
        handle_unref(handles[i]);
    free(side->spanned);
    region_unref(side->region);
    blob_unref(side->blob);
}

enum cause side_resolve(struct node *node, struct side *side, unsigned access)
{
    struct handle *const *handles;
    struct region *region = NULL;
    enum cause cause = CAUSE_NONE;
    /* The first goes last, and leaves its region. */
    for (uint32_t i = side_handles(side, &handles); i-- > 0;)
        cause = graver_cause(handle_resolve(node, handles[i], access, &region), cause);
    if (cause || !region || region == side->region)
        return cause;
    region_unref(side->region);
    side->region = region_ref(region);
    return CAUSE_NONE;
}

static struct side section_of(const struct side *side, uint32_t index, uint64_t position)
{
    const struct sections *sections = side->spanned->sections;
    uint64_t begin = sections->repeat && index ? sections->entries[index - 1].end : 0;
    return (struct side){.handle =
                             handle_find(&side->spanned->client->handles, sections->entries[index].handle),
                         .extent = extent_after(side->extent, position - begin),
                         .blob = side->blob};
}

enum cause side_check(const struct side *side, uint64_t size)
{
    if (!side->spanned)
        return extent_check(side->extent, size, side->region->size)
                   ?: bounds_check(handle_bounds(side->handle), side->extent, size);
    const struct sections *sections = side->spanned->sections;
    uint64_t begin = 0, fits_in = UINT64_MAX;
    for (uint32_t i = 0; i < sections->count; begin = sections->entries[i++].end) {
        struct side section = section_of(side, i, begin);
        assert(section.handle); /* the request holds it in the table */
        uint64_t limit = handle_region(section.handle)->size;
        uint64_t bytes = sections->entries[i].end - begin;
        enum cause cause =
            sections->repeat && limit >= fits_in ? CAUSE_NONE : extent_check(section.extent, bytes, limit);
        if (cause || (cause = bounds_check(handle_bounds(section.handle), section.extent, bytes)))
            return cause;
        fits_in = MIN(fits_in, limit);
    }
    return CAUSE_NONE;
}

struct side side_section(const struct side *side, uint64_t position, uint64_t *size)
{
    if (!side->spanned)
        return (struct side){side->handle, .extent = extent_after(side->extent, position),
                             .blob = side->blob};
    const struct sections *sections = side->spanned->sections;
    uint32_t low = 0, high = sections->count - 1;
    while (low < high) {
        uint32_t middle = low + (high - low) / 2;
        if (sections->entries[middle].end > position)
            high = middle;
        else
            low = middle + 1;
    }
    *size = MIN(*size, sections->entries[low].end - position);
    return section_of(side, low, position);
}
