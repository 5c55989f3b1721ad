/* Groups and their collectives. gpurdma.h includes this file.
 *
 * Every rank calls the same collectives in the same order, with the same count, type, operation and root.
 * A call never waits: it makes a request, and a group runs its requests one after another. Buffers may be any
 * memory, GPU or host, registered or not, of any kind on each rank. The caller leaves them alone until the
 * request has ended. A collective waits for no CUDA stream unless it is put on one.
 *
 * A collective that fails, is cancelled or passes its deadline breaks the group on every rank: its outputs
 * are undefined, and all later calls fail in the same way. The error's text names the rank at fault.
 *
 *   EINVAL           ranks disagree on a collective or on the group's size
 *   EEXIST           a rank was claimed twice, or the group's name is taken
 *   EPROTONOSUPPORT  the ranks' libraries have different versions of groups
 *   ETIMEDOUT        a rank did not join, or did not take part, within the deadline
 *   EOWNERDEAD       a rank died, or left too early
 *   ECANCELED        a rank aborted the group, or cancelled a collective
 *   EHOSTUNREACH     a rank's node cannot be reached
 *   ECONNRESET       a rank's daemon crashed under a collective
 *   EIO, ENOMEM      a rank's GPU or NIC failed, or its memory ran out
 *
 * To retry, close the group and form a new one. A call that is refused for its own arguments, or with
 * -EAGAIN, breaks nothing, and does not count as made.
 */
#ifndef GPURDMA_H
#include "gpurdma.h"
#endif

#ifndef GPURDMA_GROUPS_H
#define GPURDMA_GROUPS_H

typedef struct gpurdma_group gpurdma_group;

#define GPURDMA_RANKS_MAX 4096
#define GPURDMA_ANY_RANK (-1)

/* Integers wrap around. FP16 and BF16 accumulate in FP32, and are rounded once. */
enum {
    GPURDMA_FP64 = 1,
    GPURDMA_FP32,
    GPURDMA_FP16,
    GPURDMA_BF16,
    GPURDMA_INT8,
    GPURDMA_UINT8,
    GPURDMA_INT32,
    GPURDMA_UINT32,
    GPURDMA_INT64,
    GPURDMA_UINT64,
};

/* An average of integers is exact, and then rounded towards zero. In MIN and MAX a NaN wins. */
enum { GPURDMA_SUM = 1, GPURDMA_PRODUCT, GPURDMA_MIN, GPURDMA_MAX, GPURDMA_AVERAGE };

/* Joining and leaving */

struct gpurdma_group_opts {
    size_t size;
    uint64_t join_timeout_ms; /* 0 is five minutes */
    /* For each collective without a timeout_ms of its own, counted from its turn. 0 is ten minutes. */
    uint64_t timeout_ms;
    unsigned flags;    /* GPURDMA_GROUP_* */
    unsigned reserved; /* must be 0 */
};

enum { GPURDMA_GROUP_NO_MAPPING = 1 }; /* this rank shares no memory with others, as if alone on its node */

/* Waits until all ranks have joined. The name is "HOST:PORT/name", with the address of rank 0's daemon, or
 * just "name" on that node. It is free again as soon as the group has formed. */
int gpurdma_group_join(gpurdma_client *client, const char *name, int rank, int size,
                       const struct gpurdma_group_opts *opts, gpurdma_group **group);
/* The same, with the rank, the size and rank 0's node from what torchrun, mpirun or Slurm has put into the
 * environment. The name tells one job's groups apart, and may be NULL. */
int gpurdma_group_join_env(gpurdma_client *client, const char *name, const struct gpurdma_group_opts *opts,
                           gpurdma_group **group);

/* Joining without a name: every rank opens, rank 0 hands its address to the others by any means, and every
 * rank connects to it, which waits for all. Close the group even if that fails. */
int gpurdma_group_open(gpurdma_client *client, int rank, int size, const struct gpurdma_group_opts *opts,
                       gpurdma_group **group);
int gpurdma_group_address(gpurdma_group *group, struct gpurdma_address *address);
int gpurdma_group_connect(gpurdma_group *group, const struct gpurdma_address *rank_zero);

/* Breaks the group, from any thread. It returns at once and needs no other rank. Every rank's requests end
 * with -ECANCELED. */
void gpurdma_group_abort(gpurdma_group *group);
/* Leaves and frees. The others still finish the collectives that this rank has finished. If requests are
 * running it aborts first; they still have to be retired. gpurdma_close closes what is left. */
void gpurdma_group_close(gpurdma_group *group);

struct gpurdma_group_info {
    size_t size;
    int rank, ranks;
    int node, nodes;             /* a node is a set of ranks that share memory */
    int local_rank, local_ranks; /* on this node */
    int status;                  /* 0, or the negative errno that broke the group... */
    int culprit;                 /* ...and the rank at fault, or -1 */
    uint64_t scratch_bytes;      /* held by this rank, host and GPU */
    char why[512];               /* what broke it, or else why a slower way is taken, or "" */
};

int gpurdma_group_query(gpurdma_group *group, struct gpurdma_group_info *info);

/* Messages between ranks, as gpurdma_send and gpurdma_recv. They never mix with collectives. */

int gpurdma_group_send(gpurdma_group *group, int to, uint64_t tag, const void *buffer, size_t bytes,
                       const struct gpurdma_copy_opts *opts, gpurdma_request *request);
/* The completion's peer is the sender's rank. */
int gpurdma_group_recv(gpurdma_group *group, int from, uint64_t tag, uint64_t mask, void *buffer,
                       size_t bytes, const struct gpurdma_copy_opts *opts, gpurdma_request *request);

/* Collectives. Counts are in elements. A buffer that a rank does not use may be NULL. "In place" means the
 * overlap that each names; any other overlap gives -EINVAL. */

/* In place: output == input. All ranks get the same bits. */
int gpurdma_allreduce(gpurdma_group *group, void *output, const void *input, size_t count, unsigned type,
                      unsigned operation, const struct gpurdma_copy_opts *opts, gpurdma_request *request);
/* Only the root has an output. In place: output == input. */
int gpurdma_reduce(gpurdma_group *group, void *output, const void *input, size_t count, unsigned type,
                   unsigned operation, int root, const struct gpurdma_copy_opts *opts,
                   gpurdma_request *request);
/* The input has a block of count elements for each rank. In place: the output is this rank's block. */
int gpurdma_reduce_scatter(gpurdma_group *group, void *output, const void *input, size_t count, unsigned type,
                           unsigned operation, const struct gpurdma_copy_opts *opts,
                           gpurdma_request *request);
/* Only the root has an input. In place: output == input. */
int gpurdma_broadcast(gpurdma_group *group, void *output, const void *input, size_t count, unsigned type,
                      int root, const struct gpurdma_copy_opts *opts, gpurdma_request *request);
/* The output has a block of count elements for each rank. In place: the input is this rank's block. */
int gpurdma_allgather(gpurdma_group *group, void *output, const void *input, size_t count, unsigned type,
                      const struct gpurdma_copy_opts *opts, gpurdma_request *request);
/* The same, but only the root has an output. */
int gpurdma_gather(gpurdma_group *group, void *output, const void *input, size_t count, unsigned type,
                   int root, const struct gpurdma_copy_opts *opts, gpurdma_request *request);
/* Only the root has an input, with a block for each rank. In place: the output is the root's block. */
int gpurdma_scatter(gpurdma_group *group, void *output, const void *input, size_t count, unsigned type,
                    int root, const struct gpurdma_copy_opts *opts, gpurdma_request *request);
/* Block j of rank i's input becomes block i of rank j's output. In place: output == input. */
int gpurdma_alltoall(gpurdma_group *group, void *output, const void *input, size_t count, unsigned type,
                     const struct gpurdma_copy_opts *opts, gpurdma_request *request);
/* The same with a count and an offset, in elements, for each block. NULL offsets put the blocks end to end.
 * The arrays may be reused on return. In place: the same buffer, counts and offsets on both sides. */
int gpurdma_alltoallv(gpurdma_group *group, void *output, const size_t *output_counts,
                      const size_t *output_offsets, const void *input, const size_t *input_counts,
                      const size_t *input_offsets, unsigned type, const struct gpurdma_copy_opts *opts,
                      gpurdma_request *request);
int gpurdma_barrier(gpurdma_group *group, const struct gpurdma_copy_opts *opts, gpurdma_request *request);

/* Algorithms of the three reductions */

enum {
    GPURDMA_AUTOMATIC,
    /* Within a node */
    GPURDMA_WITHIN_SHARED_BUFFER, /* inputs meet in one shared buffer, and are reduced together */
    GPURDMA_WITHIN_BINOMIAL,      /* pairs reduce in log2(ranks) rounds, and the result is broadcast */
    GPURDMA_WITHIN_SLICES,        /* every rank reduces its own slice of all inputs */
    /* Across nodes */
    GPURDMA_ACROSS_LATENCY,   /* the fewest steps */
    GPURDMA_ACROSS_BANDWIDTH, /* the fewest bytes: a reduce-scatter, then an allgather */
};

struct gpurdma_algorithm {
    size_t size;
    unsigned within, across;
};

/* Holds for the calls that follow, and must be the same on every rank. NULL leaves both automatic. */
int gpurdma_group_force(gpurdma_group *group, const struct gpurdma_algorithm *algorithm);
/* What a reduction with inputs of count elements would take. */
int gpurdma_group_algorithm(gpurdma_group *group, size_t count, unsigned type,
                            struct gpurdma_algorithm *algorithm);
/* "binomial" for GPURDMA_WITHIN_BINOMIAL; "unknown" for any other value. */
const char *gpurdma_algorithm_name(unsigned algorithm);

#endif
