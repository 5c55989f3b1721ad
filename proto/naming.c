#include "proto/naming.h"

#include <string.h>

#include "proto/text.h"

static bool is_plain_text(const char *text)
{
    char cleaned[NAME_TEXT_MAX];
    text_clean(cleaned, sizeof(cleaned), text);
    return strcmp(cleaned, text) == 0;
}

size_t name_address_length(const char *text)
{
    size_t length = strcspn(text, "/");
    return memchr(text, ':', length) ? length : 0;
}

const char *name_problem(const char *name)
{
    if (!*name)
        return "the name is empty; give one, as 'name' or, to look it up, 'HOST:PORT/name'";
    if (strlen(name) >= NAME_TEXT_MAX)
        return "the name is too long; shorten it to 255 bytes";
    if (!is_plain_text(name))
        return "the name has a control character, or is not UTF-8; use plain text";
    if (name_address_length(name))
        return "the name has a colon before its first slash, and would read as HOST:PORT; leave it out";
    return NULL;
}

const char *name_space_problem(const char *name_space)
{
    if (strlen(name_space) >= NAME_SPACE_MAX)
        return "the namespace is too long; shorten it, or GPURDMA_NAMESPACE, to 63 bytes";
    if (!is_plain_text(name_space))
        return "the namespace has a control character, or is not UTF-8; use plain text, also in "
               "GPURDMA_NAMESPACE";
    return NULL;
}

const char *name_kind_text(unsigned kind)
{
    return kind == NAME_TOKEN ? "token" : kind == NAME_ENDPOINT ? "endpoint" : "unknown";
}
