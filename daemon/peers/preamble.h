/* The first bytes of every connection to a daemon's port. Their layout is the same in every version.
 *
 * Control: the acceptor answers with its own preamble, and TLS follows.
 * Data: a ticket follows, the acceptor answers with its own ticket or closes, and frames follow. */
#pragma once

#include <string.h>

#include "daemon/peers/ticket.h"
#include "proto/wire.h"

#define PREAMBLE_MAGIC "gpurdma"

enum purpose { PURPOSE_CONTROL = 1, PURPOSE_DATA };

struct preamble {
    char magic[8];
    uint16_t oldest_version, newest_version;
    uint32_t purpose;
};

struct data_opening {
    struct preamble preamble;
    struct ticket ticket;
};

static inline struct preamble preamble_make(enum purpose purpose)
{
    return (struct preamble){PREAMBLE_MAGIC, WIRE_VERSION_OLDEST, WIRE_VERSION, purpose};
}

static inline bool preamble_has_magic(const struct preamble *preamble)
{
    return memcmp(preamble->magic, PREAMBLE_MAGIC, sizeof(preamble->magic)) == 0;
}

/* The newest version that we have in common with a peer, or 0. */
static inline unsigned common_version(unsigned oldest, unsigned newest)
{
    unsigned version = MIN(newest, WIRE_VERSION);
    return version >= oldest && version >= WIRE_VERSION_OLDEST ? version : 0;
}
