#include "daemon/control/json.h"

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
