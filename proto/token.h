/* Tokens: "gpurdma1.", then in base64url the fields below and a checksum. */
#pragma once

#include "proto/basics.h"
#include "proto/cause.h"

#define TOKEN_TEXT_MAX 512
#define ADDRESS_MAX 264 /* HOST:PORT and its NUL */
#define GRANT_SECRET_BYTES 32
#define GRANT_REGIONS_MAX 65536U

struct grant_id {
    uint8_t bytes[16];
};

struct node_id {
    uint8_t bytes[16];
};

struct token {
    uint64_t cluster; /* derived from the cluster key; 0 without one */
    struct node_id node;
    struct grant_id grant;
    uint64_t size; /* of the first region; a hint, as are count and access: the owner's daemon decides */
    uint32_t count;
    uint8_t access;
    char address[ADDRESS_MAX]; /* empty if the daemon serves its own node only */
};

void token_format(const struct token *token, char text[TOKEN_TEXT_MAX]);
/* Returns CAUSE_NONE, CAUSE_TOKEN_DAMAGED, or CAUSE_VERSION for a later format. Surrounding white space is
 * ignored. */
enum cause token_parse(const char *text, struct token *token);
