/* An endpoint's address. See docs/pairs.md. */
#pragma once

#include <string.h>

#include "proto/token.h"

#define ADDRESS_VERSION 1
#define ENDPOINT_SECRET_BYTES 32

enum host_kind { HOST_NONE, HOST_TEXT, HOST_IPV6 };

struct endpoint_id {
    uint8_t bytes[12];
};

struct endpoint_address {
    uint8_t version, host_kind;
    uint16_t port;
    struct node_id node;
    struct endpoint_id endpoint; /* the hash of a secret that only its library knows */
    char host[28];               /* padded with NULs */
    uint32_t checksum;
};

_Static_assert(sizeof(struct endpoint_address) == 64, "addresses are compared and sent as bytes");

/* Takes a name, or a numeric address without brackets. Returns false if it does not fit. */
bool address_set_host(struct endpoint_address *address, const char *host, uint16_t port);
/* Sets the version and the checksum. */
void address_seal(struct endpoint_address *address);
/* Returns CAUSE_NONE, CAUSE_ADDRESS_DAMAGED, or CAUSE_VERSION for a later format. */
enum cause address_verify(const struct endpoint_address *address);
/* HOST:PORT of a verified address; empty if its daemon serves its own node only. */
void address_daemon(const struct endpoint_address *address, char text[ADDRESS_MAX]);

static inline bool address_equal(const struct endpoint_address *a, const struct endpoint_address *b)
{
    return memcmp(a, b, sizeof(*a)) == 0;
}

static inline bool address_is_on(const struct endpoint_address *address, const struct node_id *node)
{
    return memcmp(&address->node, node, sizeof(*node)) == 0;
}
