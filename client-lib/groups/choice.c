/* Which algorithm a reduction takes. It depends only on what all ranks know, so they choose alike. */
#include "client-lib/groups/plans.h"
#include "client-lib/sized.h"

/* Below this, steps between nodes cost more than bytes do. */
#define LATENCY_BOUND_BYTES (64 * KIB)
/* Below this, one rank is done with all of it before the others could share it out. */
#define SLICES_BYTES (32 * KIB)
/* Staged chunks of this size stay in the cores' caches. Beside buffers that do not, half of it does better.
 */
#define CACHED_CHUNK_BYTES (256 * KIB)
#define UNCACHED_INPUT_BYTES (16 * MIB)
/* Other requests wait while a chunk is reduced. */
#define DIRECT_CHUNK_BYTES MIB

static uint64_t largest_input(const gpurdma_group *group, const struct signature *signature)
{
    bool blocks =
        signature->kind == REDUCE_SCATTER || signature->kind == SCATTER || signature->kind == ALLTOALL;
    return block_bytes(signature) * (blocks ? (uint64_t)group->size : 1);
}

bool is_small(const gpurdma_group *group, const struct signature *signature)
{
    return largest_input(group, signature) <= SMALL_BYTES && signature->kind != ALLTOALLV &&
           signature->within == GPURDMA_AUTOMATIC;
}

struct gpurdma_algorithm choose_algorithm(const gpurdma_group *group, const struct signature *signature)
{
    uint64_t bytes = largest_input(group, signature);
    struct gpurdma_algorithm chosen = {sizeof(chosen), signature->within, signature->across};
    if (chosen.within == GPURDMA_AUTOMATIC) {
        bool whole = bytes <= SMALL_BYTES || (group->node_count > 1 && bytes < SLICES_BYTES);
        chosen.within = whole ? GPURDMA_WITHIN_SHARED_BUFFER : GPURDMA_WITHIN_SLICES;
    }
    if (chosen.across == GPURDMA_AUTOMATIC)
        chosen.across = bytes <= LATENCY_BOUND_BYTES ? GPURDMA_ACROSS_LATENCY : GPURDMA_ACROSS_BANDWIDTH;
    return chosen;
}

uint64_t chunk_bytes(const gpurdma_group *group)
{
    /* Nodes do not know whether each other's data is on the GPU. */
    if (group->node_count > 1)
        return HOST_AREA_BYTES;
    if (group->run.on_gpu)
        return GPU_AREA_BYTES;
    if (group->run.direct)
        return DIRECT_CHUNK_BYTES;
    bool uncached = largest_input(group, &group->run.call->signature) >= UNCACHED_INPUT_BYTES;
    return uncached ? CACHED_CHUNK_BYTES / 2 : CACHED_CHUNK_BYTES;
}

int gpurdma_group_force(gpurdma_group *group, const struct gpurdma_algorithm *algorithm)
{
    struct gpurdma_algorithm wanted;
    int status = group_check(group);
    if (status == 0)
        status = sized_read(&wanted, sizeof(wanted), algorithm, "gpurdma_algorithm");
    if (status < 0)
        return status;
    if (wanted.within > GPURDMA_WITHIN_SLICES)
        return fail(-EINVAL, "%u is no algorithm within a node; use GPURDMA_WITHIN_* or GPURDMA_AUTOMATIC",
                    wanted.within);
    if (wanted.across != GPURDMA_AUTOMATIC && wanted.across != GPURDMA_ACROSS_LATENCY &&
        wanted.across != GPURDMA_ACROSS_BANDWIDTH)
        return fail(-EINVAL, "%u is no algorithm across nodes; use GPURDMA_ACROSS_* or GPURDMA_AUTOMATIC",
                    wanted.across);
    progress_lock(group->progress);
    group->forced = wanted;
    progress_unlock(group->progress);
    return 0;
}

int gpurdma_group_algorithm(gpurdma_group *group, size_t count, unsigned type,
                            struct gpurdma_algorithm *algorithm)
{
    int status = group_check(group);
    if (status < 0)
        return status;
    if (!algorithm)
        return fail_null("algorithm");
    if ((status = sized_check(algorithm, "gpurdma_algorithm")) < 0 || (status = check_type(type)) < 0)
        return status;
    progress_lock(group->progress);
    status = group_check_usable(group);
    struct signature signature = {.count = MIN(count, UINT32_MAX),
                                  .kind = ALLREDUCE,
                                  .type = (uint8_t)(type - GPURDMA_FP64),
                                  .within = (uint8_t)group->forced.within,
                                  .across = (uint8_t)group->forced.across};
    struct gpurdma_algorithm chosen = choose_algorithm(group, &signature);
    progress_unlock(group->progress);
    if (status == 0)
        sized_write(algorithm, algorithm->size, &chosen, sizeof(chosen));
    return status;
}

const char *gpurdma_algorithm_name(unsigned algorithm)
{
    static const char *const names[] = {
        [GPURDMA_AUTOMATIC] = "automatic",      [GPURDMA_WITHIN_SHARED_BUFFER] = "shared-buffer",
        [GPURDMA_WITHIN_BINOMIAL] = "binomial", [GPURDMA_WITHIN_SLICES] = "slices",
        [GPURDMA_ACROSS_LATENCY] = "latency",   [GPURDMA_ACROSS_BANDWIDTH] = "bandwidth",
    };
    return algorithm < ARRAY_SIZE(names) ? names[algorithm] : "unknown";
}
