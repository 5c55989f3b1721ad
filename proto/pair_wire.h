/* The body of a FRAME_PAIRS: entries, one after another. None is answered, and each may be lost with its
 * connection or come twice. See docs/pairs.md. */
#pragma once

#include "proto/address.h"

enum entry_kind {
    ENTRY_BYTES = 1, /* `bytes` bytes of the ring follow, perhaps none */
    ENTRY_OPEN,      /* a pair_opening */
    ENTRY_END,       /* a pair_opening with a cause; without a handle, the addresses and from_nonce tell */
    ENTRY_REFUSAL,   /* a pair_opening with only a cause and the addresses: no pair is begun */
};

enum {
    ENTRY_URGENT = 1, /* acknowledge at once */
    ENTRY_CLOSED = 2, /* the endpoint has closed and takes nothing more, though its last bytes may follow */
};

/* Every entry also tells how the opposite direction stands. */
struct pair_entry {
    uint8_t kind, flags;
    uint16_t cause;
    uint32_t bytes;  /* a multiple of 8 */
    uint64_t handle; /* the receiving daemon's for the pair; 0 in an opening if it is not known yet */
    uint64_t position;
    uint64_t arrived, consumed;
};

struct pair_opening {
    struct pair_entry entry;
    uint64_t from_handle;
    uint64_t from_nonce, to_nonce; /* the latter is 0 unless the two have been in touch */
    struct endpoint_address from, to;
};
