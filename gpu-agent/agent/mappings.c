#include "gpu-agent/agent/mappings.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "gpu-agent/foreign.h"
#include "proto/agent_ring.h"
#include "proto/shm.h"

enum mapping_kind { MAPPING_LEGACY, MAPPING_VMM, MAPPING_PINNED, MAPPING_UNPINNED };

struct mapping {
    struct list link;
    enum mapping_kind kind;
    const struct gpu *gpu; /* in whose context it was opened */
    CUdeviceptr base;
    uint64_t size;
    uint64_t skip; /* from the base to the address that the daemon knows */
    size_t chunks_mapped;
    uint64_t chunk_sizes[];
};

void mappings_init(struct mappings *mappings, const struct gpus *gpus)
{
    *mappings = (struct mappings){.gpus = gpus, .lock = PTHREAD_MUTEX_INITIALIZER};
    list_init(&mappings->all);
}

/* Peer access between contexts does not cover VMM memory. As there, a failure costs only speed. */
static void allow_peer(const struct gpus *gpus, const struct mapping *mapping, struct gpu *peer)
{
    if (mapping->kind == MAPPING_VMM && peer->open && gpu_can_reach(gpus, peer, mapping->gpu))
        gpu_note_no_peer_access(
            peer, foreign_allow(gpus->cuda, (struct foreign){mapping->base, mapping->size}, peer->ordinal));
}

static int open_gpu_once(struct mappings *mappings, struct gpu *gpu, struct failure *failure)
{
    int error = 0;
    pthread_mutex_lock(&mappings->lock);
    if (!gpu->open && !(error = gpu_open(mappings->gpus, gpu, failure))) {
        list_for_each (struct mapping, mapping, &mappings->all, link)
            allow_peer(mappings->gpus, mapping, gpu);
    }
    pthread_mutex_unlock(&mappings->lock);
    return error;
}

/* Makes the GPU's context current. */
static struct mapping *mapping_new(struct mappings *mappings, ProtobufCBinaryData uuid, size_t chunk_count,
                                   struct failure *failure)
{
    struct gpu *gpu = gpus_find(mappings->gpus, uuid, failure);
    if (!gpu || open_gpu_once(mappings, gpu, failure))
        return NULL;
    struct mapping *mapping = calloc(1, sizeof(*mapping) + chunk_count * sizeof(uint64_t));
    if (!mapping) {
        failure_set(failure, CAUSE_NO_MEMORY, "%s", cause_text(CAUSE_NO_MEMORY));
        return NULL;
    }
    mapping->gpu = gpu;
    exit_if_ruined(mappings->gpus->cuda->cuCtxSetCurrent(gpu->context));
    return mapping;
}

static void keep(struct mappings *mappings, struct mapping *mapping, int place, Agt__Mapping *opened)
{
    opened->address = mapping->base + mapping->skip;
    opened->size = mapping->size - mapping->skip;
    opened->place = place;
    pthread_mutex_lock(&mappings->lock);
    for (int i = 0; i < mappings->gpus->count; i++)
        allow_peer(mappings->gpus, mapping, &mappings->gpus->all[i]);
    list_append(&mappings->all, &mapping->link);
    pthread_mutex_unlock(&mappings->lock);
}

/* Undoes as much as was done. */
static CUresult mapping_free(const struct cuda_driver *cuda, struct mapping *mapping)
{
    CUresult result = cuda->cuCtxSetCurrent(mapping->gpu->context);
    if (!result && mapping->base) {
        if (mapping->kind == MAPPING_LEGACY)
            result = cuda->cuIpcCloseMemHandle(mapping->base);
        else if (mapping->kind == MAPPING_VMM)
            result = foreign_unmap_chunks(cuda, (struct foreign){mapping->base, mapping->size},
                                          mapping->chunk_sizes, mapping->chunks_mapped);
        else if (mapping->kind == MAPPING_PINNED)
            result = cuda->cuMemHostUnregister((void *)mapping->base);
        if (!result && mapping->kind >= MAPPING_PINNED)
            munmap((void *)mapping->base, mapping->size);
    }
    free(mapping);
    return result;
}

static CUresult open_export(const struct cuda_driver *cuda, struct mapping *mapping,
                            const Agt__OpenGpu *export, const int *fds)
{
    struct foreign opened = {0};
    size_t count = export->n_chunk_sizes;
    CUresult result =
        count ? foreign_map_chunks(cuda, export->chunk_sizes, fds, count, mapping->gpu->ordinal, &opened)
              : foreign_open_legacy(cuda, export->ipc_handle.data, export->ipc_handle.len, &opened);
    mapping->kind = count ? MAPPING_VMM : MAPPING_LEGACY;
    mapping->base = opened.base;
    mapping->size = opened.size;
    for (; mapping->chunks_mapped < count; mapping->chunks_mapped++)
        mapping->chunk_sizes[mapping->chunks_mapped] = export->chunk_sizes[mapping->chunks_mapped];
    return result;
}

int mappings_open_gpu(struct mappings *mappings, const Agt__OpenGpu *export, const int *fds,
                      Agt__Mapping *opened, struct failure *failure)
{
    const struct cuda_driver *cuda = mappings->gpus->cuda;
    struct mapping *mapping = mapping_new(mappings, export->uuid, export->n_chunk_sizes, failure);
    if (!mapping)
        return cause_status(failure->cause);
    CUresult result = open_export(cuda, mapping, export, fds);
    if (!result) {
        keep(mappings, mapping, mapping->gpu->ordinal, opened);
        return 0;
    }
    mapping_free(cuda, mapping);
    pthread_mutex_lock(&mappings->lock);
    gpus_check_health(mappings->gpus, result);
    pthread_mutex_unlock(&mappings->lock);
    if (export->n_chunk_sizes)
        return failure_set(failure, CAUSE_GPU_FAILED,
                           "the daemon's agent cannot map the VMM chunks (%s); check that they are whole and "
                           "all on that GPU",
                           cuda_error_name(result));
    return failure_set(
        failure, CAUSE_GPU_FAILED,
        "the daemon's agent cannot open the CUDA IPC handle (%s); that may need the daemon's user "
        "and its PID and IPC namespaces, which memory from gpurdma_alloc does not",
        cuda_error_name(result));
}

static void pin(const struct cuda_driver *cuda, struct mapping *mapping, struct failure *failure)
{
    CUresult result = cuda->cuMemHostRegister((void *)mapping->base, mapping->size,
                                              CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
    mapping->kind = result ? MAPPING_UNPINNED : MAPPING_PINNED;
    if (result)
        failure_set(
            failure, CAUSE_NONE,
            "CUDA cannot pin %llu bytes of shared memory (%s), so GPU copies to and from them are slow; "
            "check the free memory",
            (unsigned long long)mapping->size, cuda_error_name(result));
}

int mappings_open_host(struct mappings *mappings, const Agt__OpenHost *host, int fd, Agt__Mapping *opened,
                       struct failure *failure)
{
    uint64_t page = sysconf(_SC_PAGESIZE);
    struct mapping *mapping = mapping_new(mappings, host->uuid, 0, failure);
    if (!mapping)
        return cause_status(failure->cause);
    mapping->skip = host->offset % page;
    mapping->size = roundup(mapping->skip + host->size, page);
    mapping->base = (uintptr_t)shm_map(fd, host->offset - mapping->skip, mapping->size);
    if (!mapping->base) {
        int error =
            failure_set(failure, CAUSE_NO_MEMORY, "the daemon's agent cannot map shared memory (%s); %s",
                        strerror(errno), "check vm.max_map_count and ulimit -v");
        free(mapping);
        return error;
    }
    pin(mappings->gpus->cuda, mapping, failure);
    keep(mappings, mapping, mapping->kind == MAPPING_PINNED ? AGENT_PINNED : AGENT_UNPINNED, opened);
    return 0;
}

static struct mapping *take_mapping(struct mappings *mappings, uint64_t address)
{
    struct mapping *found = NULL;
    pthread_mutex_lock(&mappings->lock);
    list_for_each (struct mapping, mapping, &mappings->all, link) {
        if (mapping->base + mapping->skip == address) {
            list_remove(&mapping->link);
            found = mapping;
            break;
        }
    }
    pthread_mutex_unlock(&mappings->lock);
    return found;
}

int mappings_close(struct mappings *mappings, uint64_t address, struct failure *failure)
{
    struct mapping *mapping = take_mapping(mappings, address);
    CUresult result = mapping ? mapping_free(mappings->gpus->cuda, mapping) : CUDA_ERROR_NOT_FOUND;
    if (result)
        return failure_set(failure, CAUSE_GPU_FAILED, "the daemon's agent cannot close memory (%s)",
                           cuda_error_name(result));
    return 0;
}
