/* HOST:PORT, with an IPv6 host in brackets. Nothing here needs the lock. */
#pragma once

#include <netinet/in.h>
#include <sys/socket.h>

#include "proto/token.h"

#define ADDRESS_HOST_MAX 256
#define ENDPOINTS_MAX 32

struct address {
    char host[ADDRESS_HOST_MAX]; /* without brackets; "*" for every address of either family */
    uint16_t port;
};

/* A numeric address with its port. */
union endpoint {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

struct endpoints {
    union endpoint at[ENDPOINTS_MAX];
    unsigned count;
};

/* Returns 0 or -EINVAL. An empty host reads as "*". */
int address_parse(const char *text, struct address *address);
void address_format(const struct address *address, char text[ADDRESS_MAX]);
/* "*", 0.0.0.0 or :: */
bool address_is_wildcard(const struct address *address);
/* Returns 0 with at least one endpoint, or getaddrinfo's error. It can block, unless numeric_only. */
int address_resolve(const struct address *address, bool numeric_only, struct endpoints *endpoints);

socklen_t endpoint_size(const union endpoint *endpoint);
uint16_t endpoint_port(const union endpoint *endpoint);
void endpoint_set_port(union endpoint *endpoint, uint16_t port);
/* Neither link-local nor of another family than IP's. address may be NULL. */
bool endpoint_is_routable(const struct sockaddr *address);
/* The length of the hosts' common prefix, or -1 if their families differ. */
int endpoint_common_bits(const union endpoint *a, const union endpoint *b);
int endpoint_bits(const union endpoint *endpoint);
bool endpoint_same_host(const union endpoint *a, const union endpoint *b);
/* A numeric HOST:PORT. */
bool endpoint_parse(const char *text, union endpoint *endpoint);
/* A socket's own address, with IPv4 as such also on an IPv6 socket. */
union endpoint endpoint_of_socket(int fd);
void endpoint_format(const union endpoint *endpoint, char text[ADDRESS_MAX]);
