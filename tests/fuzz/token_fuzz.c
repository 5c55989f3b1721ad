/* Texts that people and programs pass around: tokens, endpoints' and nodes' addresses, names and key files.
 * Each parser gets every input, and what it accepts must come back the same from its own writer. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/peers/address.h"
#include "proto/address.h"
#include "proto/keyfile.h"
#include "proto/naming.h"
#include "proto/text.h"
#include "tests/fuzz/fuzz.h"

static struct {
    unsigned tokens, endpoints, nodes, names, key_files;
} accepted;

static bool is_clean(const char *text)
{
    char cleaned[1024];
    text_clean(cleaned, sizeof(cleaned), text);
    return !strcmp(cleaned, text);
}

static void read_token(const char *text)
{
    struct token token, untouched;
    char again[TOKEN_TEXT_MAX];
    memset(&token, 0x5a, sizeof(token));
    memcpy(&untouched, &token, sizeof(token));
    if (token_parse(text, &token)) {
        invariant(!memcmp((uint8_t *)&token, (uint8_t *)&untouched, sizeof(token)));
        return;
    }
    token_format(&token, again);
    invariant(strstr(text, again) && is_clean(token.address) && token.count - 1 < GRANT_REGIONS_MAX);
    accepted.tokens++;
}

/* A changed token fails its checksum, so tokens are also made from the input. */
static void make_token(const uint8_t *bytes, size_t size)
{
    struct token token, parsed;
    char text[TOKEN_TEXT_MAX];
    take(&token, sizeof(token), &bytes, &size);
    token_format(&token, text);
    read_token(text);
    if (token_parse(text, &parsed))
        return;
    invariant(parsed.size == token.size && !strncmp(parsed.address, token.address, ADDRESS_MAX - 1));
    text[token.size % strlen(text)] ^= (char)(token.access | 1);
    invariant(token_parse(text, &parsed) != CAUSE_NONE);
}

static void read_node_address(const char *text)
{
    struct address address, again;
    char formatted[ADDRESS_MAX];
    if (address_parse(text, &address))
        return;
    address_format(&address, formatted);
    invariant(is_clean(formatted) && address_parse(formatted, &again) == 0);
    invariant(again.port == address.port && !strcmp(again.host, address.host));
    accepted.nodes++;
}

static void read_endpoint(const uint8_t *bytes, size_t size)
{
    struct endpoint_address address;
    char text[ADDRESS_MAX];
    take(&address, sizeof(address), &bytes, &size);
    if (address_verify(&address))
        address_seal(&address);
    if (address_verify(&address))
        return;
    address_daemon(&address, text);
    invariant(is_clean(text));
    read_node_address(text);
    address.endpoint.bytes[0] ^= 1;
    invariant(address_verify(&address) == CAUSE_ADDRESS_DAMAGED);
    accepted.endpoints++;
}

static void read_name(const char *text)
{
    char cleaned[NAME_SPACE_MAX];
    text_clean(cleaned, sizeof(cleaned), text);
    invariant(!name_space_problem(cleaned) && name_address_length(text) <= strlen(text));
    for (const char *at = cleaned; *at; at++)
        invariant((uint8_t)*at >= ' ' && *at != 0x7f);
    if (name_problem(text))
        return;
    invariant(strlen(text) < NAME_TEXT_MAX && is_clean(text));
    accepted.names++;
}

static void read_key_file(const uint8_t *bytes, size_t size)
{
    struct keyfile file = {0};
    struct failure failure = {0};
    if (keyfile_load(as_file(bytes, size), &file, &failure)) {
        invariant(!file.count && *failure.text && is_clean(failure.text));
        return;
    }
    invariant(file.count - 1 < KEYFILE_KEYS_MAX && (file.count == 1 || file.cluster));
    for (unsigned key = 0; key < file.count; key++) {
        char digits[2 * KEYFILE_KEY_BYTES + 1], *text = strndup((const char *)bytes, size);
        for (size_t i = 0; i < KEYFILE_KEY_BYTES; i++)
            snprintf(digits + 2 * i, 3, "%02x", file.keys[key][i]);
        invariant(strcasestr(text, digits));
        free(text);
    }
    accepted.key_files++;
}

void fuzz_open(void)
{
}

void fuzz_one(const uint8_t *bytes, size_t size)
{
    char *text = strndup((const char *)bytes, size);
    read_token(text);
    read_node_address(text);
    read_name(text);
    free(text);
    make_token(bytes, size);
    read_endpoint(bytes, size);
    read_key_file(bytes, size);
}

#define DIGITS "00112233445566778899aabbccddeeff00112233445566778899AABBCCDDEEFF"

void fuzz_sow(void)
{
    char text[TOKEN_TEXT_MAX];
    struct token token = {1, {{2}}, {{3}}, MIB, 1, ACCESS_READ, "node1:7471"};
    token_format(&token, text);
    const char *const texts[] = {text,
                                 "gpurdma2.AAAA",
                                 "node1:7471",
                                 "[fe80::1%eth0]:1",
                                 "node1:7471/caf\xc3\xa9",
                                 "\xf0\x9f\x98\x80/\xe2\x80\xa8",
                                 "gpurdma-key-1 " DIGITS "\n",
                                 "\xef\xbb\xbf# a comment\r\ngpurdma-key-1 " DIGITS "\ngpurdma-next-1 " DIGITS
                                 "\ngpurdma-cluster-1 0123456789abcdef\n"};
    for (size_t i = 0; i < ARRAY_SIZE(texts); i++)
        seed(texts[i], strlen(texts[i]));
    seed(&token, sizeof(token));

    struct endpoint_address address = {0};
    address_set_host(&address, "::1", 7471);
    address_seal(&address);
    seed(&address, sizeof(address));
    invariant(accepted.tokens >= 2 && accepted.endpoints && accepted.nodes >= 3 && accepted.names &&
              accepted.key_files == 2);
}
