/* An input for the rig is a script: steps apart by a marker, so that a change in one leaves the others whole.
 * A step is a byte for its kind, a byte that chooses something, and a body. */
#pragma once

#include "tests/fuzz/rig.h"

enum step {
    /* The subject's socket. */
    STEP_CALL,     /* a Call; the choice has two digits in base 16, each an enum passed */
    STEP_BABBLE,   /* bytes */
    STEP_NEWCOMER, /* it begins again before its Hello; on the admin socket if the choice is odd */
    /* Its shared memory. */
    STEP_REQUEST, /* a ring_request */
    STEP_CANCEL,  /* of the request that the choice numbers */
    STEP_REPEAT,  /* submits that request again */
    STEP_ARENA,   /* bytes, at the choice times ARENA_STEP */
    STEP_QUEUES,  /* opens its device queues, over these first bytes */
    STEP_POST,    /* a device_entry, to the chosen queue */
    STEP_PORT, /* opens its port, and overwrites words of the first slot; the choice is an enum pair_part */
    STEP_NOTE,
    STEP_ANSWER, /* staged jobs end with the choice as their cause */
    /* The peer. */
    STEP_MESSAGE,
    STEP_LINE_BYTES,
    STEP_FRAME, /* the choice is the priority */
    STEP_LANE_BYTES,
    STEP_REDIAL, /* a Message on a new line */
    STEP_TICKET, /* a new lane */
    /* Time. */
    STEP_STALL, /* the choice has an enum stall for each who is to keep silent */
    STEP_WAIT,  /* for the choice times 10 ms */
    STEP_KINDS
};

enum passed {
    PASS_NOTHING,
    PASS_MEMORY,
    PASS_UNSEALED,
    PASS_PIPE,
    PASS_STREAM,
    PASS_PACKETS,
    PASS_FOLDER,
    PASS_KINDS
};
enum pair_part { PART_SENT, PART_RECEIVED, PART_MIRROR, PART_ANSWERS, PART_KINDS };
enum stall { STALL_SUBJECT = 1, STALL_BYSTANDER = 2, STALL_PEER = 4 };
#define ARENA_STEP 256

/* For fuzz_open and fuzz_one. Steps whose bit is not in `kinds` are passed over. */
const struct rig *script_open(void);
void script_play(const uint8_t *bytes, size_t size, uint32_t kinds);

/* For fuzz_sow: steps add up until they are sown. */
void add_step(enum step kind, unsigned choice, const void *body, size_t size);
void add_message(enum step kind, unsigned choice, const void *message);
void sow_steps(void);
#define ADD(kind, choice, ...) add_step(kind, choice, &(__VA_ARGS__), sizeof(__VA_ARGS__))

/* Encoded extents, one of each kind, for SAMPLE_BYTES bytes in a region of the rig. */
#define SAMPLE_BYTES 512
struct sample {
    size_t size;
    uint64_t words[20];
};
extern const struct sample samples[5];
