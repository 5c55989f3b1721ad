/*
 * Legacy IPC. A handle names the exporter's memfd, which the importer opens through /proc. Two locked bytes
 * of that file per allocation say whether it is still exported and whether it is open; the kernel drops a
 * dead process's.
 */
#include "tests/cuda/dmabuf.h"
#include "tests/cuda/memory.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

struct handle {
    uint64_t process, id, size, inode;
    uint64_t kept_as; /* the backing's id at the keeper, or 0 */
    uint32_t offset, uid;
    int32_t pid, fd, gpu;
    uint32_t check;
};

_Static_assert(sizeof(struct handle) == sizeof(CUipcMemHandle), "every byte of a handle counts");

enum mark { MARK_EXPORTED, MARK_OPEN };

static uint32_t checksum(const struct handle *handle)
{
    uint32_t hash = 2166136261U;
    for (size_t i = 0; i < offsetof(struct handle, check); i++)
        hash = (hash ^ ((const unsigned char *)handle)[i]) * 16777619U;
    return hash;
}

static struct flock mark_lock(uint64_t id, enum mark mark, short type)
{
    return (struct flock){.l_type = type, .l_start = (off_t)(id * 2 + mark), .l_len = 1};
}

/* The exporter's lock belongs to its process, the importer's to its mapping; neither passes to a forked
 * child. */
static void set_mark(int fd, uint64_t id, enum mark mark, short type)
{
    struct flock lock = mark_lock(id, mark, type);
    if (fcntl(fd, mark == MARK_OPEN ? F_OFD_SETLK : F_SETLK, &lock))
        die("cannot lock a memfd: %s", strerror(errno));
}

static bool has_mark(int fd, uint64_t id, enum mark mark)
{
    struct flock lock = mark_lock(id, mark, F_WRLCK);
    return fcntl(fd, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

void ipc_withdraw(const struct range *range)
{
    if (has_mark(range->backing->fd, range->id, MARK_OPEN))
        violation("%#llx was freed before its importer called cuIpcCloseMemHandle",
                  (unsigned long long)range->at.start);
    set_mark(range->backing->fd, range->id, MARK_EXPORTED, F_UNLCK);
}

bool ipc_is_orphan(const struct range *range)
{
    return range->import.fd >= 0 && !has_mark(range->import.fd, range->import.id, MARK_EXPORTED);
}

static uint64_t inode_of(int fd)
{
    struct stat status;
    return fstat(fd, &status) ? 0 : status.st_ino;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *pHandle, CUdeviceptr dptr)
{
    ENTER(NEED_CONTEXT);
    struct range *range = intervals_find(&ranges, dptr);
    if (!range || range->kind != RANGE_DEVICE)
        return CUDA_ERROR_INVALID_VALUE;
    struct backing *backing = range->backing;
    if (settings()->ipc_any_user && !backing->kept) {
        flock(backing->fd, LOCK_EX);
        TRY(keeper_deposit(backing->fd, backing));
        backing->kept = true;
    }
    set_mark(backing->fd, range->id, MARK_EXPORTED, F_RDLCK);
    range->exported = true;

    struct handle handle = {
        .process = process.id,
        .id = range->id,
        .size = range->at.end - range->at.start,
        .inode = inode_of(backing->fd),
        .kept_as = backing->kept ? backing->id : 0,
        .offset = (uint32_t)(range->at.start - range->span->at.start),
        .uid = geteuid(),
        .pid = getpid(),
        .fd = backing->fd,
        .gpu = range->gpu,
    };
    handle.check = checksum(&handle);
    memcpy(pHandle, &handle, sizeof handle);
    return CUDA_SUCCESS;
}

/* O_PATH opens nothing, for the number may by now be some other file of some other process. */
static int locate_backing(const struct handle *handle)
{
    if (handle->kept_as)
        return double_keeper_fetch(handle->process, handle->kept_as);
    if (handle->uid != geteuid())
        return -1;
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", handle->pid, handle->fd);
    return open(path, O_PATH | O_CLOEXEC);
}

static int open_backing(const struct handle *handle)
{
    int located = locate_backing(handle);
    if (located < 0)
        return -1;
    int fd = inode_of(located) == handle->inode ? reopen(located) : -1;
    close(located);
    if (fd >= 0 && !has_mark(fd, handle->id, MARK_EXPORTED)) {
        close(fd);
        return -1;
    }
    return fd;
}

static struct range *find_import(const struct handle *handle)
{
    for (size_t i = 0; i < ranges.count; i++) {
        struct range *range = (struct range *)ranges.items[i];
        if (range->kind == RANGE_IPC && range->context == current_context() &&
            range->import.process == handle->process && range->import.id == handle->id)
            return range;
    }
    return NULL;
}

static struct range *map_import(const struct handle *handle, int fd)
{
    struct span *span = span_create(handle->offset + handle->size, GRANULE);
    if (!span)
        return NULL;
    if (backing_import(fd, handle->gpu, span->at.end - span->at.start, &span->backing)) {
        span_destroy(span);
        return NULL;
    }
    view_map(span->at.start, span->backing);
    set_mark(fd, handle->id, MARK_OPEN, F_RDLCK);

    struct range *range =
        range_create(RANGE_IPC, span->at.start + handle->offset, handle->size, current_context());
    range->gpu = handle->gpu;
    range->import.process = handle->process;
    range->import.id = handle->id;
    if (settings()->orphans_fault)
        range->import.fd = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    return range;
}

static CUresult check_open(const struct handle *handle, unsigned flags)
{
    if (flags & ~CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS || handle->check != checksum(handle))
        return CUDA_ERROR_INVALID_VALUE;
    if (handle->process == process.id)
        return CUDA_ERROR_INVALID_CONTEXT;
    if (!settings()->ipc)
        return CUDA_ERROR_INVALID_HANDLE;
    if (ordinal_of(handle->gpu) < 0)
        return CUDA_ERROR_INVALID_DEVICE;
    if (handle->gpu != current_context()->gpu && (!settings()->peer || !flags))
        return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *pdptr, CUipcMemHandle handle, unsigned Flags)
{
    ENTER(NEED_CONTEXT);
    struct handle decoded;
    memcpy(&decoded, &handle, sizeof decoded);
    TRY(check_open(&decoded, Flags));
    int fd = open_backing(&decoded);
    if (fd < 0)
        return CUDA_ERROR_INVALID_HANDLE;
    struct range *range = find_import(&decoded);
    if (!range)
        range = map_import(&decoded, fd);
    close(fd);
    if (!range)
        return CUDA_ERROR_OUT_OF_MEMORY;
    range->import.opens++;
    *pdptr = range->at.start;
    if (settings()->open_delay_us)
        pause_unlocked((uint64_t)settings()->open_delay_us);
    return CUDA_SUCCESS;
}

/* A process that has faulted touches the memory no more, so its exporter may free it. */
CUresult cuIpcCloseMemHandle(CUdeviceptr dptr)
{
    ENTER(NEED_INIT);
    if (!current_context())
        return CUDA_ERROR_INVALID_CONTEXT;
    struct range *range = range_drained(dptr, RANGE_IPC);
    if (!range || range->context != current_context())
        return CUDA_ERROR_INVALID_VALUE;
    if (--range->import.opens == 0)
        range_destroy(range);
    return process.fault;
}
