#include "proto/layout/exchange.h"
#include "proto/layout/transpose.h"

#define BLOCK_BYTES (16 * KIB) /* of records, which stay in the cache while each field has its turn */

_Static_assert(LAYOUT_FIELDS_MAX <= TRANSPOSE_COLUMNS_MAX, "all fields can be one matrix");

/* Whole records from `first` on. */
struct records {
    const struct layout *layout;
    char *base, *packed;
    uint64_t bytes; /* of each */
    uint64_t first, count;
};

static void exchange_part(const struct records *records, uint64_t skipped, uint64_t size,
                          enum direction direction)
{
    char *packed = records->packed;
    for (const struct field *field = layout_fields(records->layout); size; field++) {
        if (skipped >= field->bytes) {
            skipped -= field->bytes;
            continue;
        }
        uint64_t length = MIN(size, field->bytes - skipped);
        exchange_piece(records->base + field->offset + records->first * field->stride + skipped, packed,
                       length, direction);
        packed += length;
        size -= length;
        skipped = 0;
    }
}

/* How many fields from this one on are plain arrays of one element size. */
static size_t count_arrays(const struct layout *layout, size_t first)
{
    const struct field *fields = layout_fields(layout);
    uint64_t size = fields[first].bytes;
    size_t end = first;
    while (end < layout->count && fields[end].bytes == size && fields[end].stride == size)
        end++;
    return is_transposable(size) ? end - first : 0;
}

static void exchange_block(const struct records *block, enum direction direction)
{
    const struct field *fields = layout_fields(block->layout);
    char *packed = block->packed, *columns[LAYOUT_FIELDS_MAX];
    for (size_t i = 0; i < block->layout->count; i++)
        columns[i] = block->base + fields[i].offset + block->first * fields[i].stride;
    for (size_t i = 0; i < block->layout->count;) {
        size_t arrays = count_arrays(block->layout, i), size = fields[i].bytes;
        if (arrays > 1)
            transpose(&(struct matrix){columns + i, arrays, packed, block->bytes, block->count, size},
                      direction);
        else
            exchange_row((struct row){columns[i], packed, fields[i].stride, block->bytes, size, block->count},
                         direction);
        i += MAX(arrays, 1);
        packed += MAX(arrays, 1) * size;
    }
}

static void exchange_records(struct records records, enum direction direction)
{
    bool one_matrix =
        count_arrays(records.layout, 0) == records.layout->count; /* which makes its own blocks */
    uint64_t end = records.first + records.count;
    uint64_t most = one_matrix ? records.count : roundup(BLOCK_BYTES / records.bytes + 1, CACHE_LINE);
    for (; records.first < end; records.first += records.count) {
        records.count = MIN(most, end - records.first);
        exchange_block(&records, direction);
        records.packed += records.count * records.bytes;
    }
}

void exchange_fields(char *base, struct extent extent, char *packed, uint64_t size, enum direction direction)
{
    uint64_t bytes = record_bytes(extent.layout), position = extent.position - extent.layout->start;
    struct records records = {extent.layout, base, packed, bytes, position / bytes, 0};
    uint64_t skipped = position % bytes;
    if (skipped) {
        uint64_t head = MIN(size, bytes - skipped);
        exchange_part(&records, skipped, head, direction);
        records.first++;
        records.packed += head;
        size -= head;
    }
    records.count = size / bytes;
    exchange_records(records, direction);
    records.first += records.count;
    records.packed += records.count * bytes;
    exchange_part(&records, 0, size % bytes, direction);
}
