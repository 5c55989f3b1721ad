/* Why something failed. The numbers cross rings and the wire, so new causes go at the end. */
#pragma once

enum cause {
    CAUSE_NONE,
    CAUSE_INVALID,
    CAUSE_RANGE,
    CAUSE_TOO_BIG,
    CAUSE_OVERLAP,
    CAUSE_BAD_WORD,
    CAUSE_NO_READ,
    CAUSE_NO_WRITE,
    CAUSE_TOKEN_DAMAGED,
    CAUSE_OTHER_CLUSTER,
    CAUSE_WRONG_KEY,
    CAUSE_VERSION,
    CAUSE_NO_DAEMON,
    CAUSE_MEMLOCK,
    CAUSE_NO_MEMORY,
    CAUSE_NO_PATH,
    CAUSE_QUOTA,
    CAUSE_REVOKED,
    CAUSE_UNKNOWN_GRANT,
    CAUSE_OWNER_GONE,
    CAUSE_LEASE_CLOSED,
    CAUSE_UNREACHABLE,
    CAUSE_PEER_CRASHED,
    CAUSE_NOT_LISTENING,
    CAUSE_DAEMON_LOST,
    CAUSE_CANCELLED,
    CAUSE_RELEASED,
    CAUSE_DEADLINE,
    CAUSE_GPU_FAILED,
    CAUSE_NIC_FAILED,
    CAUSE_STAGED_FAILED,
    CAUSE_RETRY, /* never a request's result: the work is done again */
    CAUSE_DISK_FULL,
    CAUSE_FILE_SHORT,
    CAUSE_FILE_FAILED,
    CAUSE_NOT_PERMITTED,
    CAUSE_TRUNCATED,
    CAUSE_ENDPOINT_GONE,
    CAUSE_ADDRESS_DAMAGED,
    CAUSE_PROTOCOL,
    CAUSE_NAME_TAKEN,
    CAUSE_NAME_UNKNOWN,
    CAUSE_RANKS_DISAGREE,
    CAUSE_RANK_LOST,
    CAUSE_GROUP_ABORTED,
    CAUSE_MESSAGE_ABANDONED,
    CAUSE_UNSETTLED,
    CAUSE_SWEPT, /* never a request's result: an errand's asker sends the bytes again */
    CAUSE_PAIR_LOST,
    CAUSE_GAP, /* the library's own */
    CAUSE_COUNT
};

/* Both take any number, also one from a newer release. */
int cause_status(unsigned cause); /* 0 or a negative errno */
const char *cause_text(unsigned cause);

/* For a request whose outcome is unknown. "Cancelled" would say that nothing of it lands any more. */
enum cause cause_when_unknown(enum cause cause);

/* A cause, and a text that names the particulars and the remedy. */
struct failure {
    enum cause cause;
    char text[400];
};

/* Fills in the failure, and returns its cause's negative errno. */
int failure_set(struct failure *failure, enum cause cause, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
