#include "proto/token.h"

#include <string.h>

#define NAME "gpurdma"
#define PREFIX NAME "1."
#define WHITE_SPACE " \t\n\v\f\r"

/* The address follows, without its NUL, and then the checksum of both. */
struct __attribute__((packed)) fields {
    uint64_t cluster;
    struct node_id node;
    struct grant_id grant;
    uint64_t size;
    uint32_t count;
    uint8_t access;
};

#define BYTES_MIN (sizeof(struct fields) + sizeof(uint32_t))
#define BYTES_MAX (BYTES_MIN + ADDRESS_MAX - 1)
#define DIGITS_MAX ((BYTES_MAX * 8 + 5) / 6)
_Static_assert(sizeof(PREFIX) + DIGITS_MAX <= TOKEN_TEXT_MAX, "the longest token fits");

static const char alphabet[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_";

/* CRC-32 catches every change within 32 bits, and so every single changed character. */
static uint32_t checksum(const uint8_t *bytes, size_t size)
{
    uint32_t crc = UINT32_MAX;
    for (size_t i = 0; i < size; i++) {
        crc ^= bytes[i];
        for (int bit = 0; bit < 8; bit++)
            crc = crc >> 1 ^ (crc & 1 ? 0xedb88320U : 0);
    }
    return ~crc;
}

static void base64_encode(char *text, const uint8_t *bytes, size_t size)
{
    uint32_t pending = 0, bits = 0;
    for (size_t i = 0; i < size; i++) {
        pending = pending << 8 | bytes[i];
        for (bits += 8; bits >= 6; bits -= 6)
            *text++ = alphabet[pending >> (bits - 6) & 63];
    }
    if (bits)
        *text++ = alphabet[pending << (6 - bits) & 63];
    *text = '\0';
}

/* Returns the number of bytes, or 0 unless the digits are exactly what base64_encode makes of them. */
static size_t base64_decode(uint8_t *bytes, const char *text, size_t digits)
{
    uint32_t pending = 0, bits = 0;
    size_t size = 0;
    for (size_t i = 0; i < digits; i++) {
        const char *digit = memchr(alphabet, text[i], sizeof(alphabet) - 1);
        if (!digit)
            return 0;
        pending = pending << 6 | (uint32_t)(digit - alphabet);
        bits += 6;
        if (bits >= 8) {
            bits -= 8;
            bytes[size++] = pending >> bits;
        }
    }
    return bits < 6 && !(pending & ((1U << bits) - 1)) ? size : 0;
}

void token_format(const struct token *token, char text[TOKEN_TEXT_MAX])
{
    struct fields fields = {token->cluster, token->node,  token->grant,
                            token->size,    token->count, token->access};
    size_t address_length = strnlen(token->address, ADDRESS_MAX - 1), size = sizeof(fields) + address_length;
    uint8_t bytes[BYTES_MAX];
    memcpy(bytes, &fields, sizeof(fields));
    memcpy(bytes + sizeof(fields), token->address, address_length);
    uint32_t sum = checksum(bytes, size);
    memcpy(bytes + size, &sum, sizeof(sum));
    base64_encode(stpcpy(text, PREFIX), bytes, size + sizeof(sum));
}

static bool is_later_format(const char *text)
{
    if (strncmp(text, NAME, strlen(NAME)) != 0)
        return false;
    const char *version = text + strlen(NAME);
    size_t digits = strspn(version, "0123456789");
    return digits && version[0] != '0' && version[digits] == '.';
}

static bool is_printable(const uint8_t *bytes, size_t size)
{
    for (size_t i = 0; i < size; i++)
        if (bytes[i] < ' ' || bytes[i] > '~')
            return false;
    return true;
}

static bool unpack(const uint8_t *bytes, size_t size, struct token *token)
{
    struct fields fields;
    uint32_t sum;
    if (size < BYTES_MIN)
        return false;
    memcpy(&fields, bytes, sizeof(fields));
    memcpy(&sum, bytes + size - sizeof(sum), sizeof(sum));
    if (sum != checksum(bytes, size - sizeof(sum)) || !fields.count || fields.count > GRANT_REGIONS_MAX ||
        !is_printable(bytes + sizeof(fields), size - BYTES_MIN))
        return false;
    *token = (struct token){fields.cluster, fields.node, fields.grant, fields.size, fields.count,
                            fields.access,  ""};
    memcpy(token->address, bytes + sizeof(fields), size - BYTES_MIN);
    return true;
}

enum cause token_parse(const char *text, struct token *token)
{
    text += strspn(text, WHITE_SPACE);
    if (strncmp(text, PREFIX, strlen(PREFIX)) != 0)
        return is_later_format(text) ? CAUSE_VERSION : CAUSE_TOKEN_DAMAGED;
    text += strlen(PREFIX);
    size_t digits = strcspn(text, WHITE_SPACE);
    if (digits > DIGITS_MAX || text[digits + strspn(text + digits, WHITE_SPACE)])
        return CAUSE_TOKEN_DAMAGED;
    uint8_t bytes[BYTES_MAX] = {0};
    return unpack(bytes, base64_decode(bytes, text, digits), token) ? CAUSE_NONE : CAUSE_TOKEN_DAMAGED;
}
