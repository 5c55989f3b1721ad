/* Sides of records and fields. */
#include <inttypes.h>

#include "client-lib/checks.h"
#include "client-lib/error.h"
#include "client-lib/side.h"

static int check_field(struct side *side, size_t index)
{
    struct gpurdma_field field = side->layout.fields[index];
    uint64_t records = side->layout.records, last, bytes;
    if (!field.bytes)
        return 0;
    if (__builtin_mul_overflow(records - 1, field.stride, &last) ||
        __builtin_add_overflow(last, field.offset, &last) ||
        __builtin_add_overflow(last, side->layout.offset, &last) ||
        __builtin_mul_overflow(records, field.bytes, &bytes) ||
        __builtin_add_overflow(side->size, bytes, &side->size))
        return side_fail_overflow(side);
    if (check_range(side->region, last, field.bytes, side->role) < 0)
        return fail(-ERANGE, "field %zu of record %" PRIu64 ": %s", index, records - 1, gpurdma_last_error());
    return 0;
}

/* Drops empty fields, and joins those that are neighbours in every record. Returns how many are left. */
static uint32_t merge_fields(const struct gpurdma_layout *layout, struct field *merged)
{
    uint32_t count = 0;
    struct field *previous = NULL;
    for (size_t i = 0; i < layout->count; i++) {
        struct gpurdma_field given = layout->fields[i];
        struct field field = {layout->offset + given.offset, layout->records > 1 ? given.stride : 0,
                              given.bytes};
        if (!field.bytes)
            continue;
        if (previous && previous->stride == field.stride &&
            previous->offset + previous->bytes == field.offset) {
            previous->bytes += field.bytes;
        } else {
            previous = &merged[count++];
            *previous = field;
        }
    }
    return count;
}

static int read_as_strided(struct side *side, struct field field)
{
    side->layout.offset = field.offset;
    side->layout.bytes = field.bytes;
    side->layout.dim_count = 1;
    side->layout.dims[0] = (struct gpurdma_dim){side->layout.records, field.stride};
    return side_read_strided(side);
}

int side_read_fields(struct side *side)
{
    const struct gpurdma_layout *layout = &side->layout;
    int status = side_check_count(side, layout->count, LAYOUT_FIELDS_MAX, "fields");
    if (status == 0)
        status = side_use_region(side, layout->region);
    if (status < 0 || !layout->count || !layout->records)
        return status;
    if (!layout->fields)
        return fail_null("fields");
    for (size_t i = 0; i < layout->count && status == 0; i++)
        status = check_field(side, i);
    if (status < 0)
        return status;
    struct field merged[LAYOUT_FIELDS_MAX];
    uint32_t count = merge_fields(layout, merged);
    if (count == 1)
        return read_as_strided(side, merged[0]);
    side->header = (struct layout){.kind = LAYOUT_FIELDS, .count = count, .unit = layout->records};
    return 0;
}

void side_encode_fields(const struct side *side, struct layout *layout)
{
    merge_fields(&side->layout, (struct field *)layout->words);
}
