#include "proto/text.h"

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* Returns the length of the UTF-8 character at text, or 0 if there is none. */
static size_t decode(const unsigned char *text, uint32_t *character)
{
    static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
    if (text[0] < 0x80) {
        *character = text[0];
        return 1;
    }
    if (text[0] < 0xc0 || text[0] >= 0xf8)
        return 0;
    size_t length = 2 + (text[0] >= 0xe0) + (text[0] >= 0xf0);
    uint32_t code = text[0] & (0x7fU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((text[i] & 0xc0) != 0x80)
            return 0;
        code = code << 6 | (text[i] & 0x3f);
    }
    if (code < smallest[length] || code > 0x10ffff || (code >= 0xd800 && code <= 0xdfff))
        return 0;
    *character = code;
    return length;
}

/* Besides C0 and C1: the line separators, and the controls that reverse the direction of what follows. */
static bool is_control(uint32_t character)
{
    return character < 0x20 || (character >= 0x7f && character <= 0x9f) ||
           (character >= 0x2028 && character <= 0x202e) || (character >= 0x2066 && character <= 0x2069);
}

void text_clean(char *out, size_t size, const char *text)
{
    size_t used = 0;
    while (used + 1 < size && *text) {
        uint32_t character = 0;
        size_t length = decode((const unsigned char *)text, &character);
        if (!length || is_control(character)) {
            out[used++] = '?';
            text += length ? length : 1;
            continue;
        }
        if (used + length >= size)
            break;
        memmove(out + used, text, length);
        used += length;
        text += length;
    }
    out[used] = '\0';
}
