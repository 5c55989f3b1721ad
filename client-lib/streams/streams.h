/* What the rest of the library asks of stream order. Call without the progress lock, unless it says so. */
#pragma once

#include "client-lib/client.h"
#include "client-lib/encoded.h"

/* Takes a caller's options, of any size. */
static inline bool opts_on_stream(const struct gpurdma_copy_opts *opts)
{
    return opts && opts->size >= offsetof(struct gpurdma_copy_opts, priority) &&
           opts->flags & GPURDMA_ON_STREAM;
}

static inline bool any_on_stream(const struct gpurdma_copy_opts *const *opts, size_t count)
{
    for (size_t i = 0; opts && i < count; i++)
        if (opts_on_stream(opts[i]))
            return true;
    return false;
}

/* In place of encoded_submit. Only a prepared copy can be captured. */
int copy_on_stream(const struct encoded_copy *copy, bool is_prepared,
                   const struct gpurdma_copy_opts *const *opts, gpurdma_request *requests);

/* Memory that a call uses. An output need not be read, unless the call may leave some of it as it was. */
struct stream_buffer {
    void *address;
    size_t size;
    bool read, written;
    bool may_stay; /* where it is, if the daemon can copy it: the call puts no work on the GPU for it then */
};

/* Any other call, to be made at its turn. */
struct stream_call {
    /* Makes it, under the progress lock, with host memory for each GPU buffer that has not stayed. */
    int (*start)(const struct stream_call *call, const struct gpurdma_range *buffers,
                 const struct gpurdma_copy_opts *opts, gpurdma_request *request);
    /* Optional: it will never be made, though others count on it. The calls of one object that have this are
     * made in the order in which they came, with or without a stream. */
    void (*abandon)(void *object);
    void *object, *other_object; /* an endpoint, a group or a region: see streams_forget */
    const void *arguments;       /* copied, as are the buffers' descriptions */
    size_t argument_bytes;
    const struct stream_buffer *buffers; /* any of them may lie within the first, and is then moved with it */
    size_t buffer_count;
};

int call_on_stream(gpurdma_client *client, const struct stream_call *call,
                   const struct gpurdma_copy_opts *opts, gpurdma_request *request);
/* With the lock, and valid while that is held: the region of GPU bytes that have stayed in place for a call
 * whose stream is being held, or NULL. Only the daemon may be asked to copy those. */
gpurdma_region *streams_region_in_place(gpurdma_client *client, struct gpurdma_range range);
/* With the lock: whether a call of this object has not had its turn yet. */
bool streams_have_waiting(const gpurdma_client *client, const void *object);

struct stream_message {
    enum { STREAM_SEND, STREAM_RECV, STREAM_RECV_CLAIMED, STREAM_GROUP_SEND, STREAM_GROUP_RECV } kind;
    void *object;       /* the endpoint or the group */
    gpurdma_peer peer;  /* or the rank */
    uint64_t tag, mask; /* the tag is the claim, if there is one */
};

int message_on_stream(gpurdma_client *client, struct stream_message message,
                      const struct gpurdma_range *buffers, size_t count, const struct gpurdma_copy_opts *opts,
                      gpurdma_request *request);

struct collective_call;

/* In place of group_submit. Without a stream it may be called with the lock, to queue behind those with one.
 */
int collective_on_stream(gpurdma_group *group, const struct collective_call *call,
                         const struct gpurdma_copy_opts *opts, gpurdma_request *request);

/* With the lock: whether a request is on a stream. */
bool streams_are_held(const gpurdma_client *client);

/* Cancels and awaits the requests that use an object which is about to go. */
void streams_forget(gpurdma_client *client, const void *object, enum cause cause);
/* Cancels all requests, for a client that is being closed. */
void streams_let_go(gpurdma_client *client);
