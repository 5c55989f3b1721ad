#include "proto/cause.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>

static const struct {
    int error;
    const char *text;
} causes[CAUSE_COUNT] = {
    [CAUSE_NONE] = {0, ""},
    [CAUSE_INVALID] = {EINVAL, "the request is malformed; check its regions and options"},
    [CAUSE_RANGE] = {ERANGE,
                     "a range leaves its region; check the offsets and the size against gpurdma_query"},
    [CAUSE_TOO_BIG] = {E2BIG, "the request has too many pieces; split it into several"},
    [CAUSE_OVERLAP] = {EINVAL, "the source and the destination overlap; copy through another region"},
    [CAUSE_BAD_WORD] = {EINVAL, "a signal or atomic needs a word of host memory; choose an address in a host "
                                "region that is a multiple of 8"},
    [CAUSE_NO_READ] = {EACCES, "the token does not allow reading, or the file is open for writing only; ask "
                               "its owner to share a readable region with GPURDMA_READ"},
    [CAUSE_NO_WRITE] = {EACCES, "the token does not allow writing, or the memory is read-only; ask its owner "
                                "to share writable memory with GPURDMA_WRITE"},
    [CAUSE_TOKEN_DAMAGED] = {EBADMSG, "the token is damaged; pass it on whole and unchanged"},
    [CAUSE_OTHER_CLUSTER] = {EXDEV,
                             "the token is from another cluster; give both daemons the same --key-file"},
    [CAUSE_WRONG_KEY] = {EKEYREJECTED,
                         "the peer has another cluster key; give both daemons the same --key-file"},
    [CAUSE_VERSION] = {EPROTONOSUPPORT,
                       "the two sides have no protocol version in common; upgrade the older"},
    [CAUSE_NO_DAEMON] = {ECONNREFUSED, "no daemon serves the socket; start gpurdmad, or set GPURDMA_SOCKET"},
    [CAUSE_MEMLOCK] = {ENOBUFS, "the daemon's locked memory is exhausted; raise LimitMEMLOCK= (ulimit -l)"},
    [CAUSE_NO_MEMORY] = {ENOMEM, "out of memory or descriptors; release some regions and try again"},
    [CAUSE_NO_PATH] = {EOPNOTSUPP,
                       "no path between these regions meets the request; allow more channels, and "
                       "see gpurdma_query and 'gpurdmactl peers' for those that exist"},
    [CAUSE_QUOTA] = {EDQUOT, "a limit on files, layouts, peers or an endpoint's unreceived messages is "
                             "reached; release or receive some, and see the manual's page on limits"},
    [CAUSE_REVOKED] = {EKEYREVOKED,
                       "the owner revoked the token or released the region; ask for a new token"},
    [CAUSE_UNKNOWN_GRANT] = {EKEYREVOKED,
                             "the owner's daemon does not know the token: it was revoked, or its "
                             "owner is gone; ask for a new token"},
    [CAUSE_OWNER_GONE] = {EOWNERDEAD, "the region's owner has exited; ask its successor for a new token"},
    [CAUSE_LEASE_CLOSED] = {ESTALE,
                            "the lease is closed, or is not this owner's; ask the owner for a new one"},
    [CAUSE_UNREACHABLE] = {EHOSTUNREACH, "the peer's daemon is unreachable; check it with 'gpurdmactl peers' "
                                         "and 'gpurdmactl ping', then try again"},
    [CAUSE_PEER_CRASHED] = {EHOSTUNREACH, "the peer's daemon was lost while the request ran; try again"},
    [CAUSE_NOT_LISTENING] = {EHOSTUNREACH,
                             "the token is for another daemon, and one of the two serves its own "
                             "node only; start both with --listen and --key-file"},
    [CAUSE_DAEMON_LOST] = {ECONNRESET, "this node's daemon crashed or has not come back; start gpurdmad and "
                                       "try again with the same handles"},
    [CAUSE_CANCELLED] = {ECANCELED, "the request was cancelled; submit it again if it is still wanted"},
    [CAUSE_RELEASED] = {ECANCELED, "a region was released while the request ran; wait for requests first"},
    [CAUSE_DEADLINE] = {ETIMEDOUT, "the request's deadline passed; try again with a longer timeout_ms"},
    [CAUSE_GPU_FAILED] = {EIO,
                          "a GPU copy failed; see the daemon's log, and check that the memory is not freed"},
    [CAUSE_NIC_FAILED] = {EIO, "the NIC refused the transfer; see the daemon's log and 'gpurdmactl devices'"},
    [CAUSE_STAGED_FAILED] =
        {EIO, "the owner's library could not copy the memory; check that it is not freed, and for "
              "GPU memory see what gpurdma_query tells its owner"},
    [CAUSE_DISK_FULL] = {ENOSPC, "the file's disk is full, or its quota or size limit is reached; make room"},
    [CAUSE_FILE_SHORT] = {ENODATA, "the file ends before its region does; restore it, or register it anew"},
    [CAUSE_FILE_FAILED] = {EIO, "the file could not be read, written or synced; see its daemon's log"},
    [CAUSE_RETRY] = {EAGAIN, "the work was interrupted; try again"},
    [CAUSE_SWEPT] = {EAGAIN, "the work was interrupted; try again"},
    [CAUSE_UNSETTLED] = {EHOSTUNREACH,
                         "the request was cancelled, but the other side has not confirmed that; its "
                         "owner can keep the bytes out by revoking the token or closing the lease"},
    [CAUSE_NOT_PERMITTED] = {EPERM, "this needs the admin socket; run it as root or as the daemon's user"},
    [CAUSE_TRUNCATED] = {EMSGSIZE, "the message was longer than its buffer; probe for its size first"},
    [CAUSE_ENDPOINT_GONE] = {EOWNERDEAD,
                             "the endpoint is closed, or its program has ended; get a new address"},
    [CAUSE_MESSAGE_ABANDONED] = {ECANCELED, "the other side gave the message up, by a cancellation or a "
                                            "deadline; send it again if it is still wanted"},
    [CAUSE_PAIR_LOST] = {EHOSTUNREACH, "the other endpoint had given this one up, as when a program is "
                                       "stopped while its daemon restarts; try again"},
    [CAUSE_GAP] = {EPIPE,
                   "contact was lost, and with it perhaps earlier buffered sends or bytes of the pipe; "
                   "agree with the peer on what has arrived, and go on"},
    [CAUSE_ADDRESS_DAMAGED] = {EBADMSG, "the endpoint's address is damaged; pass on all of its 64 bytes"},
    [CAUSE_PROTOCOL] = {EPROTO,
                        "the other program wrote nonsense to shared memory; check it for stray writes"},
    [CAUSE_NAME_TAKEN] = {EEXIST, "the name is published already; choose another name or namespace"},
    [CAUSE_NAME_UNKNOWN] = {ENOENT, "nobody has published the name; see 'gpurdmactl names' on its node"},
    [CAUSE_RANKS_DISAGREE] = {EINVAL, "the ranks disagree; all must make the same calls in the same order"},
    [CAUSE_RANK_LOST] = {EOWNERDEAD, "a rank is gone; abort the group and form a new one"},
    [CAUSE_GROUP_ABORTED] = {ECANCELED, "the group was aborted; form a new one"},
};

int cause_status(unsigned cause)
{
    return cause < CAUSE_COUNT ? -causes[cause].error : -EIO;
}

const char *cause_text(unsigned cause)
{
    return cause < CAUSE_COUNT ? causes[cause].text : "a newer gpurdmad reported a failure; see its log";
}

enum cause cause_when_unknown(enum cause cause)
{
    return cause_status(cause) == -ECANCELED ? CAUSE_UNSETTLED : cause;
}

int failure_set(struct failure *failure, enum cause cause, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(failure->text, sizeof(failure->text), format, arguments);
    va_end(arguments);
    failure->cause = cause;
    return cause_status(cause);
}
