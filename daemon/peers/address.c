#include "daemon/peers/address.h"

#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define DIGITS "0123456789"
#define NAME_CHARACTERS DIGITS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-_"

static int parse_port(const char *text)
{
    size_t length = strlen(text);
    if (length == 0 || length > 5 || strspn(text, DIGITS) != length)
        return -EINVAL;
    long port = strtol(text, NULL, 10);
    return port <= UINT16_MAX ? (int)port : -EINVAL;
}

int address_parse(const char *text, struct address *address)
{
    const char *colon = strrchr(text, ':');
    int port = colon ? parse_port(colon + 1) : -EINVAL;
    if (port < 0)
        return port;

    size_t length = colon - text;
    if (length == 0 || (length == 1 && text[0] == '*')) {
        *address = (struct address){.host = "*", .port = port};
        return 0;
    }
    bool bracketed = length > 2 && text[0] == '[' && colon[-1] == ']';
    if (bracketed) {
        text++;
        length -= 2;
    }
    bool is_ipv6 = bracketed && memchr(text, ':', length);
    if (length >= ADDRESS_HOST_MAX ||
        strspn(text, is_ipv6 ? NAME_CHARACTERS ":%" : NAME_CHARACTERS) != length)
        return -EINVAL;
    *address = (struct address){.port = port};
    memcpy(address->host, text, length);
    return 0;
}

void address_format(const struct address *address, char text[ADDRESS_MAX])
{
    if (strchr(address->host, ':'))
        snprintf(text, ADDRESS_MAX, "[%s]:%u", address->host, address->port);
    else
        snprintf(text, ADDRESS_MAX, "%s:%u", address->host, address->port);
}

bool address_is_wildcard(const struct address *address)
{
    struct endpoints endpoints;
    if (address_resolve(address, true, &endpoints) != 0)
        return false;
    const union endpoint *first = &endpoints.at[0];
    return first->any.sa_family == AF_INET ? first->v4.sin_addr.s_addr == INADDR_ANY
                                           : IN6_IS_ADDR_UNSPECIFIED(&first->v6.sin6_addr);
}

static void add_endpoint(struct endpoints *endpoints, const struct addrinfo *info)
{
    if (endpoints->count == ENDPOINTS_MAX || (info->ai_family != AF_INET && info->ai_family != AF_INET6))
        return;
    for (unsigned i = 0; i < endpoints->count; i++)
        if (memcmp(&endpoints->at[i].any, info->ai_addr, info->ai_addrlen) == 0)
            return;
    memcpy(&endpoints->at[endpoints->count++], info->ai_addr, info->ai_addrlen);
}

int address_resolve(const struct address *address, bool numeric_only, struct endpoints *endpoints)
{
    struct addrinfo hints = {
        .ai_flags = AI_PASSIVE | AI_NUMERICSERV | (numeric_only ? AI_NUMERICHOST : 0),
        .ai_socktype = SOCK_STREAM,
    };
    char port[8];
    snprintf(port, sizeof(port), "%u", address->port);
    struct addrinfo *infos;
    int error = getaddrinfo(strcmp(address->host, "*") == 0 ? NULL : address->host, port, &hints, &infos);
    if (error)
        return error;

    struct endpoints found = {0};
    for (const struct addrinfo *info = infos; info; info = info->ai_next)
        add_endpoint(&found, info);
    freeaddrinfo(infos);
    if (found.count == 0)
        return EAI_NONAME;
    *endpoints = found;
    return 0;
}

socklen_t endpoint_size(const union endpoint *endpoint)
{
    return endpoint->any.sa_family == AF_INET ? sizeof(endpoint->v4) : sizeof(endpoint->v6);
}

uint16_t endpoint_port(const union endpoint *endpoint)
{
    return ntohs(endpoint->any.sa_family == AF_INET ? endpoint->v4.sin_port : endpoint->v6.sin6_port);
}

void endpoint_set_port(union endpoint *endpoint, uint16_t port)
{
    if (endpoint->any.sa_family == AF_INET)
        endpoint->v4.sin_port = htons(port);
    else
        endpoint->v6.sin6_port = htons(port);
}

void endpoint_format(const union endpoint *endpoint, char text[ADDRESS_MAX])
{
    struct address address = {.host = "?", .port = endpoint_port(endpoint)};
    getnameinfo(&endpoint->any, endpoint_size(endpoint), address.host, sizeof(address.host), NULL, 0,
                NI_NUMERICHOST);
    address_format(&address, text);
}

bool endpoint_is_routable(const struct sockaddr *address)
{
    if (address && address->sa_family == AF_INET)
        return ntohl(((const struct sockaddr_in *)address)->sin_addr.s_addr) >> 16 != (169 << 8 | 254);
    return address && address->sa_family == AF_INET6 &&
           !IN6_IS_ADDR_LINKLOCAL(&((const struct sockaddr_in6 *)address)->sin6_addr);
}

int endpoint_bits(const union endpoint *endpoint)
{
    return endpoint->any.sa_family == AF_INET ? 32 : 128;
}

int endpoint_common_bits(const union endpoint *a, const union endpoint *b)
{
    if (a->any.sa_family != b->any.sa_family)
        return -1;
    bool four = a->any.sa_family == AF_INET;
    const uint8_t *ours = four ? (const uint8_t *)&a->v4.sin_addr : a->v6.sin6_addr.s6_addr;
    const uint8_t *theirs = four ? (const uint8_t *)&b->v4.sin_addr : b->v6.sin6_addr.s6_addr;
    int common = 0;
    while (common < endpoint_bits(a) && !((ours[common / 8] ^ theirs[common / 8]) & (0x80 >> common % 8)))
        common++;
    return common;
}

bool endpoint_same_host(const union endpoint *a, const union endpoint *b)
{
    return endpoint_common_bits(a, b) == endpoint_bits(a);
}

bool endpoint_parse(const char *text, union endpoint *endpoint)
{
    struct address address;
    struct endpoints found;
    if (address_parse(text, &address) < 0 || address_resolve(&address, true, &found) != 0)
        return false;
    *endpoint = found.at[0];
    return true;
}

union endpoint endpoint_of_socket(int fd)
{
    union endpoint own = {.v6 = {0}};
    getsockname(fd, &own.any, &(socklen_t){sizeof(own)});
    if (own.any.sa_family != AF_INET6 || !IN6_IS_ADDR_V4MAPPED(&own.v6.sin6_addr))
        return own;
    return (union endpoint){.v4 = {AF_INET, own.v6.sin6_port, {own.v6.sin6_addr.s6_addr32[3]}}};
}
