#include "daemon/control/json.h"

#include <stdio.h>

#include "proto/text.h"

json_t *json_text_or_null(const char *text)
{
    char clean[1024];
    if (!text || !*text)
        return json_null();
    text_clean(clean, sizeof(clean), text);
    return json_string(clean);
}

json_t *json_bit_names(unsigned bits, const char *(*name)(unsigned))
{
    json_t *names = json_array();
    for (; bits; bits &= bits - 1)
        json_array_append_new(names, json_string(name(bits & -bits)));
    return names;
}

json_t *json_path(uint32_t path)
{
    json_t *names = json_array();
    for (; path & 0xf; path >>= 4)
        json_array_append_new(names, json_string(channel_name(1U << ((path & 0xf) - 1))));
    return names;
}

const char *memory_kind(const struct region *region)
{
    return region->gpu ? "gpu" : region->ways & WAY_FILE ? "file" : "host";
}

json_t *json_node_name(const struct node_id *id)
{
    char hex[2 * sizeof(id->bytes) + 1];
    for (size_t i = 0; i < sizeof(id->bytes); i++)
        snprintf(hex + 2 * i, 3, "%02x", id->bytes[i]);
    return json_string(hex);
}

void json_set_number(json_t *object, const char *key, uint64_t number)
{
    json_object_set_new(object, key, json_integer((json_int_t)number));
}
