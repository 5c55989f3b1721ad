/* Reading, writing and syncing, on the channel's threads. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/channels/file/open_file.h"

/* Headers can be older than the kernel. */
#ifndef RWF_NOAPPEND
#define RWF_NOAPPEND 0x20 /* Linux 6.9 */
#endif
#ifndef SYS_cachestat
#define SYS_cachestat 451 /* Linux 6.5 */
#endif

#define DIRECT_BYTES_MIN (256 * KIB)

/* Adjacent bytes of the file, and the pieces of memory that they go to or come from. */
struct run {
    bool writes;
    uint64_t position, bytes;
    int count;
    struct iovec pieces[IOV_MAX];
};

static void run_fill(struct run *run, struct cursor in_file, uint8_t *base, struct cursor in_memory)
{
    uint64_t most = cursor_next(&in_file, UINT64_MAX, &run->position);
    for (run->bytes = 0, run->count = 0; run->bytes < most && run->count < IOV_MAX;) {
        uint64_t offset, length = cursor_next(&in_memory, most - run->bytes, &offset);
        run->pieces[run->count++] = (struct iovec){base + offset, length};
        run->bytes += length;
    }
}

static bool is_aligned(const struct run *run, uint32_t alignment)
{
    uint64_t bits = run->position;
    for (int i = 0; i < run->count; i++)
        bits |= (uintptr_t)run->pieces[i].iov_base | run->pieces[i].iov_len;
    return bits % alignment == 0;
}

/* A kernel that will not tell leaves the page cache in use. */
static bool may_be_cached(const struct file *file, const struct run *run)
{
    uint64_t range[2] = {run->position, run->bytes};
    struct {
        uint64_t cached, dirty, writeback, evicted, recently_evicted;
    } pages;
    return syscall(SYS_cachestat, file->fd, range, &pages, 0) < 0 || pages.cached;
}

static bool direct_pays(const struct file *file, const struct run *run, bool durable)
{
    if (file->direct_fd < 0 || __atomic_load_n(&file->direct_refused, __ATOMIC_RELAXED) ||
        run->bytes < DIRECT_BYTES_MIN || !is_aligned(run, file->alignment))
        return false;
    return run->writes ? durable : !may_be_cached(file, run);
}

static ssize_t move_through(int fd, const struct run *run)
{
    return (run->writes ? pwritev : preadv)(fd, run->pieces, run->count, (off_t)run->position);
}

/* With O_APPEND, which the client can set at any time, Linux would write at the file's end. */
static ssize_t write_borrowed(int fd, const struct run *run)
{
    ssize_t written = pwritev2(fd, run->pieces, run->count, (off_t)run->position, RWF_NOAPPEND);
    if (written >= 0 || errno != EOPNOTSUPP)
        return written;
    if (fcntl(fd, F_GETFL) & O_APPEND) {
        errno = EPERM;
        return -1;
    }
    return move_through(fd, run);
}

/* Returns how many of the run's bytes have moved, or -1 with errno. */
static ssize_t move_run(struct file *file, const struct run *run, bool durable, struct file_result *result)
{
    if (direct_pays(file, run, durable)) {
        ssize_t moved = move_through(file->direct_fd, run);
        if (moved > 0) {
            result->direct_bytes += (uint64_t)moved;
            return moved;
        }
        /* The page cache has the last word on what is wrong. */
        if (moved < 0 && errno == EINVAL)
            __atomic_store_n(&file->direct_refused, true, __ATOMIC_RELAXED);
    }
    return run->writes && file->borrowed ? write_borrowed(file->fd, run) : move_through(file->fd, run);
}

/* Only a chunk's first bytes can be lent. What is not, and so any error, is left to an ordinary read. */
static ssize_t lend_run(const struct file *file, const struct run *run, struct loan *loan)
{
    if (loan->allowed && file->lends && !direct_pays(file, run, false))
        loan_make(loan, file->fd, run->position, run->bytes);
    return loan->bytes;
}

/* These return 0 or an errno, which is ENODATA at the end of the file. */
static int copy(struct file *file, struct op *op, struct file_result *result)
{
    struct run run;
    run.writes = op->dst.region->file;
    const struct place *memory = run.writes ? &op->src : &op->dst;
    struct cursor in_file, in_memory;
    cursor_start(&in_file, run.writes ? op->dst.extent : op->src.extent, op->size);
    cursor_start(&in_memory, memory->extent, op->size);
    for (bool first = true; result->bytes < op->size; first = false) {
        run_fill(&run, in_file, memory->region->base, in_memory);
        run.position += file->offset;
        ssize_t moved = first ? lend_run(file, &run, &op->loan) : 0;
        if (!moved)
            moved = move_run(file, &run, op->durable, result);
        if (moved < 0 && errno == EINTR)
            continue;
        if (moved <= 0)
            return moved < 0 ? errno : run.writes ? ENOSPC : ENODATA;
        cursor_skip(&in_file, (uint64_t)moved);
        cursor_skip(&in_memory, (uint64_t)moved);
        result->bytes += (uint64_t)moved;
    }
    return 0;
}

/* Linux reports lost writes to one sync only, and they may have been any request's. So a failure lasts. */
static int sync_data(struct file *file)
{
    pthread_mutex_lock(&file->sync_lock);
    if (!file->sync_error && TEMP_FAILURE_RETRY(fdatasync(file->fd)) < 0)
        file->sync_error = errno;
    int error = file->sync_error;
    pthread_mutex_unlock(&file->sync_lock);
    return error;
}

static void log_once(struct file *file, const struct op *op, int error)
{
    if (__atomic_exchange_n(&file->logged_error, error, __ATOMIC_RELAXED) == error)
        return;
    const char *verb = op->kind == OP_SYNC ? "sync" : op->dst.region->file ? "write" : "read";
    log_warning("cannot %s %s: %s", verb, file->name,
                error == ENODATA ? "the file ends before its region does" : strerror(error));
}

static enum cause cause_of(int error)
{
    if (error == ENOSPC || error == EDQUOT || error == EFBIG)
        return CAUSE_DISK_FULL;
    return error == ENODATA ? CAUSE_FILE_SHORT : CAUSE_FILE_FAILED;
}

struct file_result file_perform(struct op *op)
{
    struct file *file = file_of(op);
    struct file_result result = {0};
    int error = op->kind == OP_SYNC ? sync_data(file) : copy(file, op, &result);
    if (error) {
        log_once(file, op, error);
        result.cause = cause_of(error);
    }
    return result;
}
