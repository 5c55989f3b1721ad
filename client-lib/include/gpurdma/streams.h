/* Requests in the order of a CUDA stream. gpurdma.h includes this file.
 *
 * With GPURDMA_ON_STREAM in its options, a copy, an atomic, a send, a receive, a signal wait or a collective
 * starts after the work that the options' stream has so far, and holds back the stream's later work until it
 * has ended. That work sees its bytes. The call does not wait. All of a fan-out's options name one stream.
 *
 * The request is like any other, and its deadline counts from the call. However it ends, the stream goes on,
 * so look at its result before trusting what later kernels have made of its bytes. With a NULL request there
 * is nothing to retire but failures, which are in the queue by the time that the stream is synchronised.
 *
 * While the stream is being captured, gpurdma_replay with NULL requests puts the copy into the graph; every
 * other call gives -EOPNOTSUPP. Each launch of the graph then replays it, with a deadline from its turn, and
 * each failure appears in the options' queue. The copy belongs to the graph: the prepared one may be closed,
 * and the queue is busy until the graph and all its instances are destroyed. Do not run two instances of one
 * graph at once. Once a region is released, replays fail with -EINVAL; once the client is closed, they do
 * nothing. */
#ifndef GPURDMA_H
#include "gpurdma.h"
#endif

#ifndef GPURDMA_STREAMS_H
#define GPURDMA_STREAMS_H

/* Ends once an aligned 64-bit word in a host region of this client's own is at least `value`; the
 * completion's data is the word. The bytes of the copies that signalled it are then visible. `sender` is
 * NULL, or a region attached from whoever is to signal: the wait then fails when gpurdma_watch on that would
 * end. */
int gpurdma_wait_signal(gpurdma_region *region, uint64_t offset, uint64_t value, gpurdma_region *sender,
                        const struct gpurdma_copy_opts *opts, gpurdma_request *request);

#endif
