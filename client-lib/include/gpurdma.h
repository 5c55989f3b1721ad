/* gpurdma: move bytes between GPU and host memory, on one node or across nodes, through gpurdmad.
 *
 * A region is bytes somewhere; a copy moves bytes between two regions. Calls return 0 (or a count) on
 * success. On failure they return a negative errno, leave their outputs untouched, and set
 * gpurdma_last_error(). Option and result structs begin with their own size: set it to sizeof, and zero what
 * you do not use. A destination comes before its source. Offsets and lengths are in bytes, and a time has its
 * unit in its name. Later libraries may give errors, flags, ways and channels that this header lacks.
 *
 * Errors. "Unknown" means that bytes may have landed and a signal or atomic may have happened; the
 * completion's GPURDMA_OUTCOME_UNKNOWN flag tells for each request. Without that flag, a failed request's
 * signal or atomic has not happened and never will, though a part of its bytes may have been copied.
 *
 *   errno            meaning                                    retry?             signal or atomic
 *   EINVAL           a bad argument, or overlapping sides       no                 no
 *   ERANGE           a range leaves its region, or overflows    no                 no
 *   E2BIG            more pieces or regions than the limit      in smaller parts   no
 *   EACCES           the token lacks the access                 no                 no
 *   EBADMSG          the token is damaged                       no                 no
 *   EXDEV            the token is from another cluster          no                 no
 *   EKEYREJECTED     the peer has another cluster key           once that is fixed no
 *   EPROTONOSUPPORT  no protocol version in common              after an upgrade   no
 *   ECONNREFUSED     no daemon serves the socket                yes                no
 *   ENOBUFS          the daemon's locked memory is exhausted    with less memory   no
 *   ENOMEM           this process or a daemon is out of memory  with less memory   no
 *   EOPNOTSUPP       no path meets the options or flags         with other options no
 *   EAGAIN           too many requests are outstanding          after retiring one no
 *   EDQUOT           a quota is used up                         after releasing    no
 *   EKEYREVOKED      the token was revoked                      with a new token   no
 *   EOWNERDEAD       the region's owner is gone                 with a new token   no
 *   ESTALE           the lease is closed                        with a new lease   no
 *   EHOSTUNREACH     the peer is unreachable for now            copies: yes        unknown
 *   ECONNRESET       this node's daemon crashed or stayed away  copies: yes        unknown
 *   ECANCELED        cancelled, or a region was released        yes                only if flagged
 *   ETIMEDOUT        the deadline passed                        yes                only if flagged
 *   EIO              a GPU, a NIC or a file failed              maybe              no
 *   ENOSPC           a file's disk or quota is full             with more room     no
 *   ENODATA          a file is shorter than its region          no                 no
 *   EMSGSIZE         a message was longer than its buffer       no                 no
 *   EPIPE            buffered sends or a pipe's bytes were lost once both agree    only if flagged
 *   EEXIST           the name is taken                          with another name  no
 *   ENOENT           nobody has published the name              yes                no
 *   EPROTO           a daemon or a peer broke the protocol      no                 only if flagged
 *   ECHILD           the handle was made before a fork          no                 no
 */
#ifndef GPURDMA_H
#define GPURDMA_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef struct gpurdma_client gpurdma_client; /* safe to use from many threads */
typedef struct gpurdma_region gpurdma_region;
typedef struct gpurdma_queue gpurdma_queue;
typedef struct gpurdma_prepared gpurdma_prepared;
typedef struct gpurdma_endpoint gpurdma_endpoint;
typedef uint64_t gpurdma_peer;    /* an endpoint's number for another one */
typedef uint64_t gpurdma_request; /* never 0, never reused */

#define GPURDMA_API_VERSION 1 /* rises with each release that adds to these headers */

#define GPURDMA_HOST (-1) /* else a CUDA device ordinal */
#define GPURDMA_TOKEN_MAX 512
#define GPURDMA_HOPS_MAX 8
#define GPURDMA_DIMS_MAX 5
#define GPURDMA_FIELDS_MAX 64
#define GPURDMA_PIECES_MAX 4194304 /* in one array of pages or pieces */
#define GPURDMA_FAN_OUT_MAX 64

enum { GPURDMA_READ = 1, GPURDMA_WRITE = 2 };

/* This thread's last failure: the cause and the remedy. Valid until the thread's next failing call. */
const char *gpurdma_last_error(void);
/* Of the library that is loaded, as in "0.1.0". */
const char *gpurdma_version(void);

/* Clients */

struct gpurdma_open_opts {
    size_t size;
    const char *socket; /* default: $GPURDMA_SOCKET, then /run/gpurdma/gpurdma.sock */
    const char *job;    /* a label for operators, up to 63 bytes */
    /* Names and groups are seen only within it. Up to 63 bytes; default: $GPURDMA_NAMESPACE. */
    const char *name_space;
};

int gpurdma_open(const struct gpurdma_open_opts *opts, gpurdma_client **client);
/* Cancels and awaits the client's requests, then closes all that was made through it. No other thread may
 * be in a call on this client, or make one later. */
void gpurdma_close(gpurdma_client *client);

/* Regions */

/* The ways by which the daemon reaches memory. A region may have several; each copy takes the best. */
enum {
    GPURDMA_WAY_SHARED = 1, /* host memory that the daemon maps */
    GPURDMA_WAY_DIRECT = 2, /* GPU memory that the NIC reads and writes */
    GPURDMA_WAY_IPC = 4,    /* GPU memory that the daemon's agent copies */
    GPURDMA_WAY_STAGED = 8, /* a library thread copies it to and from memory shared with the daemon */
    GPURDMA_WAY_FILE = 16,  /* a file that the daemon reads and writes */
};

enum { GPURDMA_REGISTER_NO_STAGED = 1 }; /* fail with -EOPNOTSUPP rather than take the staged way */

struct gpurdma_range {
    void *address;
    size_t size;
};

/* Allocates zeroed memory that takes the fastest way. It is freed by gpurdma_release. */
int gpurdma_alloc(gpurdma_client *client, int device, size_t size, void **address, gpurdma_region **region);
/* Takes any range, GPU or host. The memory stays the caller's, and must outlive the region. */
int gpurdma_register(gpurdma_client *client, void *address, size_t size, unsigned flags,
                     gpurdma_region **region);
/* Registers all the ranges, or none. */
int gpurdma_register_batch(gpurdma_client *client, const struct gpurdma_range *ranges, size_t count,
                           unsigned flags, gpurdma_region **regions);
/* Takes size bytes of a regular file or block device from offset on; with size 0, all up to its end. The
 * descriptor's mode gives the access. A writable file need not be that long yet. The caller may close fd. */
int gpurdma_register_file(gpurdma_client *client, int fd, uint64_t offset, uint64_t size,
                          gpurdma_region **region);
/* Frees, deregisters or detaches. Cancels and awaits the requests that use the region, and revokes every
 * token that grants it. The requests still have to be retired. */
int gpurdma_release(gpurdma_region *region);

struct gpurdma_region_info {
    size_t size;
    uint64_t bytes;
    void *address;   /* NULL if attached */
    int device;      /* GPURDMA_HOST or an ordinal; attached GPU memory gives 0 */
    unsigned ways;   /* GPURDMA_WAY_* */
    unsigned access; /* GPURDMA_READ, GPURDMA_WRITE */
    unsigned remote; /* 1 if it is on another node */
    char why[512];   /* why it has these ways and no faster one */
};

int gpurdma_query(gpurdma_region *region, struct gpurdma_region_info *info);

/* Tokens */

enum { GPURDMA_ATTACH_NO_WAIT = 1 }; /* return at once; errors come with the first request */

int gpurdma_share(gpurdma_region *region, unsigned access, char token[GPURDMA_TOKEN_MAX]);
/* One token for an ordered set of one client's regions. */
int gpurdma_share_set(gpurdma_region *const *regions, size_t count, unsigned access,
                      char token[GPURDMA_TOKEN_MAX]);
/* Once it returns, nobody reads or writes through the token. For a set, name any of its regions. */
int gpurdma_revoke(gpurdma_region *region, const char *token);
int gpurdma_attach(gpurdma_client *client, const char *token, gpurdma_region **region);
/* Attaches every region of a token; count must be gpurdma_token_regions(token). Release each. */
int gpurdma_attach_set(gpurdma_client *client, const char *token, unsigned flags, gpurdma_region **regions,
                       size_t count);
/* Returns how many regions the token grants. */
int gpurdma_token_regions(const char *token);

/* Requests */

enum {
    GPURDMA_CHANNEL_MEMCPY = 1,
    GPURDMA_CHANNEL_TCP = 2,
    GPURDMA_CHANNEL_VERBS = 4,
    GPURDMA_CHANNEL_GPU = 8,     /* the agent's copies */
    GPURDMA_CHANNEL_STAGED = 16, /* a library thread's copies */
    GPURDMA_CHANNEL_FILE = 32,
};
enum { GPURDMA_PRIORITY_BULK = -1, GPURDMA_PRIORITY_NORMAL = 0, GPURDMA_PRIORITY_URGENT = 1 };
enum { GPURDMA_SIGNAL_NONE, GPURDMA_SIGNAL_SET, GPURDMA_SIGNAL_ADD };
enum {
    GPURDMA_NO_WAIT = 1, /* return -EAGAIN rather than wait for the daemon in the call */
    GPURDMA_DURABLE = 2, /* a file's new bytes are on stable storage before the signal and the completion */
    /* These overrule the planner on whether a side's pieces are packed, by the CPU or by a GPU kernel, or are
     * handed one by one to the network or the copy engine. */
    GPURDMA_PACK_SRC = 4,
    GPURDMA_PACK_DST = 8,
    GPURDMA_NO_PACK_SRC = 16,
    GPURDMA_NO_PACK_DST = 32,
    GPURDMA_WITH_DATA = 64,      /* a message carries the options' data */
    GPURDMA_BUFFERED = 128,      /* a send may succeed as soon as its buffer can be reused */
    GPURDMA_UNTIL_MATCHED = 256, /* a send succeeds only once a receive has taken it */
    GPURDMA_ON_STREAM = 512,     /* in the order of the options' CUDA stream: see gpurdma/streams.h */
};

/* Options of a copy, and of every other request as far as they apply. */
struct gpurdma_copy_opts {
    size_t size;
    unsigned flags;
    int priority;
    void *context;             /* comes back in the completion */
    gpurdma_queue *queue;      /* where it completes; NULL is the client's default queue */
    uint64_t timeout_ms;       /* the deadline, counted from the call; 0 is none */
    uint64_t lease;            /* opened by the owner of the copy's attached regions; 0 is none */
    unsigned require_channels; /* GPURDMA_CHANNEL_*: the path has a hop on each of these... */
    unsigned avoid_channels;   /* ...and on none of these */

    /* Once all bytes are visible, set or add to an aligned 64-bit word of a host region, own or attached.
     * The request succeeds only after that. Read the word with an acquire load. */
    gpurdma_region *signal_region;
    uint64_t signal_offset;
    uint64_t signal_value;
    unsigned signal; /* GPURDMA_SIGNAL_* */

    unsigned chunk_bytes; /* overrules the planner, within what the path allows; 0 does not */

    /* See gpurdma/messages.h. */
    const struct gpurdma_message *message; /* that a copy carries, or NULL */
    uint64_t data;
    unsigned topic;    /* 0 to 255: a message matches only the receives of its own */
    unsigned reserved; /* must be 0 */

    void *stream; /* with GPURDMA_ON_STREAM: a cudaStream_t or CUstream; NULL is the legacy default stream */
};

/* Copies are asynchronous, unordered, and wait for no CUDA stream unless put on one. Either side may be on
 * another node. With a NULL request, success is not reported, and a failure appears in the queue. */
int gpurdma_copy(gpurdma_region *dst, uint64_t dst_offset, gpurdma_region *src, uint64_t src_offset,
                 uint64_t size, const struct gpurdma_copy_opts *opts, gpurdma_request *request);
/* The offsets are in bytes, and the arrays may be reused on return. */
int gpurdma_copy_pages(gpurdma_region *dst, const uint64_t *dst_offsets, gpurdma_region *src,
                       const uint64_t *src_offsets, size_t count, uint64_t page_size,
                       const struct gpurdma_copy_opts *opts, gpurdma_request *request);

/* A layout lists a side's bytes in the order in which they are copied. The two sides of a copy need only have
 * the same number of bytes. A layout that writes one byte twice leaves either value there. */
enum {
    GPURDMA_LAYOUT_CONTIGUOUS, /* region, offset, bytes */
    GPURDMA_LAYOUT_STRIDED,    /* region, offset, dims, bytes: that many at each point of the dimensions */
    GPURDMA_LAYOUT_FIELDS,     /* region, offset, records, fields, count: record by record, field by field */
    GPURDMA_LAYOUT_PAGES,      /* region by region, page by page, and in each page as STRIDED from offset */
    GPURDMA_LAYOUT_PIECES,     /* pieces, count */
};

struct gpurdma_dim {
    uint64_t count;
    uint64_t stride; /* in bytes */
};

/* Record r's field lies at offset + r * stride. In an array of structs every stride is the struct's size; in
 * a struct of arrays it is the field's own. */
struct gpurdma_field {
    uint64_t offset, stride, bytes;
};

struct gpurdma_piece {
    gpurdma_region *region;
    uint64_t offset, bytes;
};

struct gpurdma_layout {
    size_t size;
    unsigned kind;
    unsigned dim_count;
    gpurdma_region *region;
    uint64_t offset;
    uint64_t bytes;
    struct gpurdma_dim dims[GPURDMA_DIMS_MAX]; /* the outermost first; the strides may be in any order */

    size_t count; /* of fields, pages or pieces */
    const struct gpurdma_field *fields;
    uint64_t records;
    const struct gpurdma_piece *pieces;

    /* Page i begins at pages[i] * page_stride, in each of the regions; or in region, if region_count is 0. */
    const uint64_t *pages;
    uint64_t page_stride;
    gpurdma_region *const *regions;
    size_t region_count;
};

/* The layouts and their arrays may be reused on return. */
int gpurdma_copy_layout(const struct gpurdma_layout *dst, const struct gpurdma_layout *src,
                        const struct gpurdma_copy_opts *opts, gpurdma_request *request);
/* One source to several destinations, whose daemons relay the bytes so that this node sends them once. Each
 * destination is a request of its own, with options of its own; opts, any of its entries, and requests may be
 * NULL. All are submitted, or none. */
int gpurdma_fan_out(const struct gpurdma_layout *const *dsts, size_t count, const struct gpurdma_layout *src,
                    const struct gpurdma_copy_opts *const *opts, gpurdma_request *requests);

/* Checks and encodes a copy, or with a count above 1 a fan-out, for any number of replays, which may overlap.
 * Once one of its regions is released, a replay fails with -EINVAL. */
int gpurdma_prepare(const struct gpurdma_layout *const *dsts, size_t count, const struct gpurdma_layout *src,
                    gpurdma_prepared **prepared);
/* opts and requests are as for gpurdma_fan_out. */
int gpurdma_replay(gpurdma_prepared *prepared, const struct gpurdma_copy_opts *const *opts,
                   gpurdma_request *requests);
/* Replays that are running go on. gpurdma_close closes what is left. */
void gpurdma_prepared_close(gpurdma_prepared *prepared);

enum { GPURDMA_EXPLAIN_JSON = 1 };

/* Describes the plan that this copy would get: its hops, estimates and reasons, and the paths that lost.
 * Nothing is copied. Free *text with free(). */
int gpurdma_explain(const struct gpurdma_layout *dst, const struct gpurdma_layout *src,
                    const struct gpurdma_copy_opts *opts, unsigned flags, char **text);

/* Atomics on an aligned 64-bit word of a host region, with read and write access. They are atomic against the
 * owner's own atomics, and happen once. *previous, if not NULL, is set by the time that the request has been
 * retired with success, and must stay valid until then. */
int gpurdma_fetch_add(gpurdma_region *region, uint64_t offset, uint64_t addend, uint64_t *previous,
                      const struct gpurdma_copy_opts *opts, gpurdma_request *request);
int gpurdma_compare_swap(gpurdma_region *region, uint64_t offset, uint64_t expected, uint64_t desired,
                         uint64_t *previous, const struct gpurdma_copy_opts *opts, gpurdma_request *request);

/* Ends when an attached region can no longer be used: with -EOWNERDEAD, -EKEYREVOKED or -EHOSTUNREACH. */
int gpurdma_watch(gpurdma_region *region, const struct gpurdma_copy_opts *opts, gpurdma_request *request);

/* A lease spans all of this client's tokens. Once the request that closes it has succeeded, copies that name
 * it touch nothing, while all others go on. Closing cannot be cancelled. */
int gpurdma_lease_open(gpurdma_client *client, uint64_t *lease);
int gpurdma_lease_close(gpurdma_client *client, uint64_t lease, const struct gpurdma_copy_opts *opts,
                        gpurdma_request *request);

/* Asks that a request end soon. It may still succeed, and it still has to be retired. If a peer does not
 * confirm that it has stopped, it ends with -EHOSTUNREACH. */
int gpurdma_cancel(gpurdma_client *client, gpurdma_request request);

/* Completions. A request is retired once: by a wait, or a poll of its queue. Timeouts: 0 polls, -1 waits. */

enum {
    GPURDMA_OUTCOME_UNKNOWN = 1, /* bytes, a signal, an atomic or a message may have landed, or may yet */
    GPURDMA_HAS_DATA = 2,        /* the message was sent with GPURDMA_WITH_DATA */
    GPURDMA_FELL_BACK = 4,       /* a large message could not be copied: see gpurdma_endpoint_query */
};

struct gpurdma_completion {
    size_t size;
    gpurdma_request request;
    void *context;
    int status; /* 0 or a negative errno */
    unsigned flags;
    const char *cause;               /* of a failure, with the remedy, else ""; valid until gpurdma_close */
    uint64_t bytes;                  /* known to be in place, counted from the copy's start */
    uint64_t started_ns;             /* CLOCK_MONOTONIC: when the daemon took the request... */
    uint64_t finished_ns;            /* ...and when it ended */
    uint16_t path[GPURDMA_HOPS_MAX]; /* the hops' channels from source to destination, then zeros */

    /* Of a message. Requests that the library ends itself, such as these, have no times and no path. */
    gpurdma_peer peer;
    uint64_t tag, data;
    uint64_t message_bytes; /* as sent, which is more than bytes if it was truncated */
};

/* Returns the request's result and retires it, or -EINPROGRESS if it still runs. */
int gpurdma_wait(gpurdma_client *client, gpurdma_request request, int timeout_ms);
/* The same, and fills in the completion whenever it retires the request, also for a failed one. */
int gpurdma_wait_completion(gpurdma_client *client, gpurdma_request request, int timeout_ms,
                            struct gpurdma_completion *completion);

/* The default queue belongs to the client, and cannot be closed. */
gpurdma_queue *gpurdma_default_queue(gpurdma_client *client);
int gpurdma_queue_open(gpurdma_client *client, gpurdma_queue **queue);
/* Fails with -EBUSY while the queue has requests that are not retired. gpurdma_close closes what is left. */
int gpurdma_queue_close(gpurdma_queue *queue);
/* Retires up to capacity requests and returns how many, 0 after timeout_ms with none. Set
 * completions[0].size; it is the size of every element. */
int gpurdma_queue_poll(gpurdma_queue *queue, struct gpurdma_completion *completions, size_t capacity,
                       int timeout_ms);
/* Returns a descriptor for poll or epoll, which the queue owns. When it is readable, call gpurdma_queue_poll
 * until that returns 0; it becomes readable again with the next completion. */
int gpurdma_queue_fd(gpurdma_queue *queue);

/* "tcp" for GPURDMA_CHANNEL_TCP, "direct" for GPURDMA_WAY_DIRECT; "unknown" for any other value. */
const char *gpurdma_channel_name(unsigned channel);
const char *gpurdma_way_name(unsigned way);

#include "gpurdma/messages.h" /* first, for struct gpurdma_address */

#include "gpurdma/device.h"
#include "gpurdma/groups.h"
#include "gpurdma/names.h"
#include "gpurdma/streams.h"

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
