/* The records that two endpoints write into their pair. See docs/messages.md. */
#pragma once

#include <gpurdma.h>

#include "proto/basics.h"

#define MESSAGES_VERSION 1

enum record_kind {
    RECORD_CREDIT = 1, /* struct credit_record; also the first record of each side, in every version */
    RECORD_WHOLE,      /* struct whole_record, the data if it has any, and the message's bytes */
    RECORD_PUSH,       /* struct envelope_record; its fragments follow unasked */
    RECORD_OFFER,      /* struct envelope_record; nothing follows until it is accepted */
    RECORD_ACCEPT,   /* struct accept_record, a struct target for each region, and a token if there are any */
    RECORD_FRAGMENT, /* a header, and the message's next bytes */
    RECORD_PLACED,   /* a header: the copy into the token's regions has succeeded */
    RECORD_WITHDRAW, /* struct stop_record, from the sender */
    RECORD_REFUSE,   /* struct stop_record, from the receiver */
    RECORD_PIPE,     /* a header, and the pipe's next bytes */
    RECORD_UNPLACED, /* a header: the copy has failed, and the offer waits to be accepted without a token */
};

enum {
    RECORD_HAS_DATA = 1,
    RECORD_FROM_GPU = 2,       /* some of an offer's bytes are on a GPU */
    RECORD_FRAGMENTS_ONLY = 4, /* an offer's sender has no use for a token */
    RECORD_FELL_BACK = 8,      /* an accept record has no token, though the message is large enough */
};

struct record_header {
    uint8_t kind, flags, topic, reserved;
    uint32_t id; /* the sender's number for a message of several records */
};

struct whole_record {
    struct record_header header;
    uint64_t tag;
};

struct envelope_record {
    struct record_header header;
    uint64_t tag, data, bytes;
};

struct accept_record {
    struct record_header header;
    uint64_t bytes; /* how many of the message's are wanted */
    uint64_t regions;
};

struct target {
    uint64_t offset, bytes;
};

struct stop_record {
    struct record_header header;
    uint64_t cause;
};

/* What a sender uses up. Limits count from the start of the pair, and only rise. */
enum credit { CREDIT_BYTES, CREDIT_OFFERS, CREDIT_PIPE, CREDIT_KINDS };

struct credit_record {
    struct record_header header;
    uint32_t oldest_version, newest_version;
    uint64_t limits[CREDIT_KINDS];
};

/* The limits before the first credit record. */
#define FIRST_BYTES_LIMIT (64 * KIB)
#define FIRST_OFFERS_LIMIT 32
#define PIPE_WINDOW (256 * KIB)

/* What a message costs beyond its bytes: about what the receiver needs to keep it. */
#define WHOLE_OVERHEAD 128
#define PUSH_OVERHEAD 512

#define ACCEPT_REGIONS_MAX 64

/* The longest accept record. */
struct accept_room {
    struct accept_record record;
    struct target targets[ACCEPT_REGIONS_MAX + GPURDMA_TOKEN_MAX / sizeof(struct target)];
};
