/* Endpoints: tagged messages and byte streams. gpurdma.h includes this file.
 *
 * Buffers may be any memory, GPU or host, registered or not, and stay untouched by the caller until the
 * request has ended; releasing memory from gpurdma_alloc cancels the requests in it. Messages of one topic
 * from one sender are matched in the order of sending, and receives in the order of posting. A send succeeds
 * once its bytes are in the receiver's memory. A small message gets there whether it is matched or not; a
 * large one, or one beyond the receiver's unmatched_bytes, waits for its receive. Like copies, messages do
 * not wait for CUDA streams.
 *
 * A receive that is cancelled before it has a message takes none. One that has its message is given half a
 * second to finish; after that the message is lost, and its send fails too unless it has succeeded. */
#ifndef GPURDMA_H
#include "gpurdma.h"
#endif

#ifndef GPURDMA_MESSAGES_H
#define GPURDMA_MESSAGES_H

#define GPURDMA_ADDRESS_BYTES 64
#define GPURDMA_ANY_PEER ((gpurdma_peer)0)
#define GPURDMA_EXACT_TAG UINT64_MAX /* as a mask; 0 matches any tag */
#define GPURDMA_BUFFERED_MAX 8192    /* a GPURDMA_BUFFERED send's host buffers may be reused on return */
#define GPURDMA_CARRIED_MAX 4096     /* of a message that a copy carries */

/* Unguessable, and all that another endpoint on any node needs. Equal addresses have equal bytes. */
struct gpurdma_address {
    uint8_t bytes[GPURDMA_ADDRESS_BYTES];
};

struct gpurdma_endpoint_opts {
    size_t size;
    uint64_t unmatched_bytes; /* how much one sender may have waiting here: from 64 KiB, or 0 for 32 MiB */
};

int gpurdma_endpoint_open(gpurdma_client *client, const struct gpurdma_endpoint_opts *opts,
                          gpurdma_endpoint **endpoint);
/* Cancels and awaits its requests, which still have to be retired. Messages whose send has succeeded are
 * delivered all the same; for buffered ones and the pipes it waits up to two seconds. No other thread may be
 * in a call on this endpoint. gpurdma_close closes what is left. */
void gpurdma_endpoint_close(gpurdma_endpoint *endpoint);
int gpurdma_endpoint_address(gpurdma_endpoint *endpoint, struct gpurdma_address *address);

struct gpurdma_endpoint_info {
    size_t size;
    uint64_t waiting;       /* messages that no receive has taken... */
    uint64_t waiting_bytes; /* ...and their bytes that are kept here */
    uint64_t copied;        /* large messages, sent or received, that went as planned copies... */
    uint64_t fell_back;     /* ...and those that could not, and went more slowly, with GPURDMA_FELL_BACK */
    char why[512];          /* the latest of those, with the remedy */
};

int gpurdma_endpoint_query(gpurdma_endpoint *endpoint, struct gpurdma_endpoint_info *info);

/* An endpoint's number for an address, which may be its own. It is the same at each call, and the same as in
 * the completions of that sender's messages. Nothing is dialled until the first request. */
int gpurdma_peer_of(gpurdma_endpoint *endpoint, const struct gpurdma_address *address, gpurdma_peer *peer);
int gpurdma_peer_address(gpurdma_endpoint *endpoint, gpurdma_peer peer, struct gpurdma_address *address);
/* Undoes gpurdma_peer_of. The number stays valid, as one from a completion does, until the peer is gone, its
 * messages are received, and 1,024 more have gone. Calls that name it then give -EOWNERDEAD. */
int gpurdma_peer_forget(gpurdma_endpoint *endpoint, gpurdma_peer peer);

int gpurdma_send(gpurdma_endpoint *endpoint, gpurdma_peer to, uint64_t tag, const void *buffer, size_t bytes,
                 const struct gpurdma_copy_opts *opts, gpurdma_request *request);
/* Takes the first message whose tag agrees with this one in the mask's bits. A longer message fills the
 * buffer, and ends the request with -EMSGSIZE. */
int gpurdma_recv(gpurdma_endpoint *endpoint, gpurdma_peer from, uint64_t tag, uint64_t mask, void *buffer,
                 size_t bytes, const struct gpurdma_copy_opts *opts, gpurdma_request *request);
/* One message from or into several buffers. The array may be reused on return. */
int gpurdma_sendv(gpurdma_endpoint *endpoint, gpurdma_peer to, uint64_t tag,
                  const struct gpurdma_range *buffers, size_t count, const struct gpurdma_copy_opts *opts,
                  gpurdma_request *request);
int gpurdma_recvv(gpurdma_endpoint *endpoint, gpurdma_peer from, uint64_t tag, uint64_t mask,
                  const struct gpurdma_range *buffers, size_t count, const struct gpurdma_copy_opts *opts,
                  gpurdma_request *request);

enum { GPURDMA_PROBE_CLAIM = 1 }; /* no receive matches the message any more, but gpurdma_recv_claimed */

struct gpurdma_envelope {
    size_t size;
    gpurdma_peer peer;
    uint64_t tag, data, bytes;
    uint64_t claim; /* 0 unless claimed */
    unsigned flags; /* GPURDMA_HAS_DATA */
    unsigned reserved;
};

/* Describes the message that such a receive would take. Returns -ENOMSG if none has come after timeout_ms. */
int gpurdma_probe(gpurdma_endpoint *endpoint, gpurdma_peer from, uint64_t tag, uint64_t mask, unsigned topic,
                  unsigned flags, int timeout_ms, struct gpurdma_envelope *envelope);
/* With no buffers, the message is dropped. */
int gpurdma_recv_claimed(gpurdma_endpoint *endpoint, uint64_t claim, const struct gpurdma_range *buffers,
                         size_t count, const struct gpurdma_copy_opts *opts, gpurdma_request *request);

/* The message of a copy's options. It is sent from `endpoint` once the copy's bytes have landed and its
 * source is no longer read, and never if the copy fails. Its bytes are host memory, and may be reused on
 * return. The request ends as that send does, with the copy's bytes; the options' topic, data and flags
 * apply. */
struct gpurdma_message {
    size_t size;
    gpurdma_endpoint *endpoint;
    gpurdma_peer to;
    uint64_t tag;
    const void *buffer;
    size_t bytes;
};

/* Any two endpoints also have a pipe: an ordered stream of bytes in each direction, apart from their
 * messages. These never wait for the peer. They return how many bytes they took or gave, which may be 0, or a
 * negative errno once the peer is gone and, for a get, all its bytes have been read. An unreachable peer is
 * reported once, and the stream goes on when it is back. If it cannot, because one side refused the other
 * or took it for dead, unread bytes are dropped, a put and a get each fail once with -EPIPE, and a new stream
 * begins. */
int64_t gpurdma_pipe_put(gpurdma_endpoint *endpoint, gpurdma_peer to, const struct gpurdma_range *buffers,
                         size_t count);
int64_t gpurdma_pipe_get(gpurdma_endpoint *endpoint, gpurdma_peer from, const struct gpurdma_range *buffers,
                         size_t count);

#endif
