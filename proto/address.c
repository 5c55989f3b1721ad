#include "proto/address.h"

#include <arpa/inet.h>
#include <stdio.h>

/* FNV-1a, which catches every single changed byte. */
static uint32_t checksum_of(const struct endpoint_address *address)
{
    uint32_t sum = 2166136261U;
    for (size_t i = 0; i < offsetof(struct endpoint_address, checksum); i++)
        sum = (sum ^ ((const uint8_t *)address)[i]) * 16777619U;
    return sum;
}

bool address_set_host(struct endpoint_address *address, const char *host, uint16_t port)
{
    char field[sizeof(address->host)] = {0};
    size_t length = strlen(host);
    bool numeric = inet_pton(AF_INET6, host, field) == 1;
    if (!numeric && length > sizeof(field))
        return false;
    if (!numeric)
        memcpy(field, host, length); // NOLINT(bugprone-not-null-terminated-result): it may fill the field
    memcpy(address->host, field, sizeof(field));
    address->host_kind = numeric ? HOST_IPV6 : HOST_TEXT;
    address->port = port;
    return true;
}

void address_seal(struct endpoint_address *address)
{
    address->version = ADDRESS_VERSION;
    address->checksum = checksum_of(address);
}

enum cause address_verify(const struct endpoint_address *address)
{
    if (address->checksum != checksum_of(address) || !address->version)
        return CAUSE_ADDRESS_DAMAGED;
    if (address->version != ADDRESS_VERSION)
        return CAUSE_VERSION;
    for (size_t i = 0; address->host_kind == HOST_TEXT && i < sizeof(address->host); i++)
        if (address->host[i] && (address->host[i] <= ' ' || address->host[i] > '~'))
            return CAUSE_ADDRESS_DAMAGED;
    return address->host_kind <= HOST_IPV6 ? CAUSE_NONE : CAUSE_ADDRESS_DAMAGED;
}

void address_daemon(const struct endpoint_address *address, char text[ADDRESS_MAX])
{
    char host[INET6_ADDRSTRLEN] = "";
    if (address->host_kind == HOST_IPV6)
        inet_ntop(AF_INET6, address->host, host, sizeof(host));
    else
        memcpy(host, address->host, sizeof(address->host));
    if (address->host_kind == HOST_NONE)
        text[0] = '\0';
    else
        snprintf(text, ADDRESS_MAX, strchr(host, ':') ? "[%s]:%u" : "%s:%u", host, address->port);
}
