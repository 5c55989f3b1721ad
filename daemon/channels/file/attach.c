/* Turns a client's descriptor into a region that can do no more than the descriptor could. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "daemon/channels/file/open_file.h"
#include "proto/file.h"
#include "proto/text.h"

struct fd_path {
    char text[32];
};

static struct fd_path path_of(int fd)
{
    struct fd_path path;
    snprintf(path.text, sizeof(path.text), "/proc/self/fd/%d", fd);
    return path;
}

/* The files of /proc, /sys and their like judge whoever reads or writes them, and that would be the daemon.
 */
static bool is_kernel_interface(int fd)
{
    static const uint32_t sizeless[] = {TMPFS_MAGIC,      RAMFS_MAGIC, HUGETLBFS_MAGIC,      NFS_SUPER_MAGIC,
                                        FUSE_SUPER_MAGIC, V9FS_MAGIC,  OVERLAYFS_SUPER_MAGIC};
    struct statfs system;
    /* Those never fail here; FUSE does for any user but its own. */
    if (fstatfs(fd, &system) < 0 || system.f_blocks)
        return false;
    for (size_t i = 0; i < ARRAY_SIZE(sizeless); i++)
        if ((uint32_t)system.f_type == sizeless[i])
            return false;
    return true;
}

static int check_rights(int fd, const struct file_facts *facts, struct failure *failure)
{
    if (S_ISREG(facts->mode) && is_kernel_interface(fd))
        return failure_set(failure, CAUSE_INVALID,
                           "the file is an interface of the kernel, as in /proc or /sys; read or write it "
                           "yourself, and copy from or to memory");
    /* A privileged daemon's write would leave these bits set. */
    bool sets_id = (facts->mode & S_ISUID) || (facts->mode & (S_ISGID | S_IXGRP)) == (S_ISGID | S_IXGRP);
    if (sets_id && (facts->access & ACCESS_WRITE))
        return failure_set(failure, CAUSE_INVALID,
                           "the file is set-user-ID or set-group-ID; set those bits after writing it");
    return 0;
}

/* O_NONBLOCK keeps the open from waiting for a lease to be given up, and means nothing afterwards. */
static int reopen(int fd, const struct file_facts *facts, int extra_flags)
{
    int kept = facts->flags & (O_ACCMODE | O_SYNC | O_DSYNC);
    int reopened = open(path_of(fd).text, kept | extra_flags | O_CLOEXEC | O_NONBLOCK);
    if (reopened >= 0 && fcntl(reopened, F_SETFL, extra_flags) < 0) {
        close(reopened);
        return -1;
    }
    return reopened;
}

static int own_description(struct file *file, const struct file_facts *facts, struct failure *failure)
{
    int own = reopen(file->fd, facts, 0);
    file->borrowed = own < 0;
    if (own >= 0) {
        close(file->fd);
        file->fd = own;
    } else if (facts->flags & O_DIRECT) {
        return failure_set(
            failure, CAUSE_INVALID,
            "the descriptor has O_DIRECT, and the daemon cannot open the file anew (%m); open it "
            "without O_DIRECT");
    }
    return 0;
}

/* Returns NULL, or why not. Whole pages keep direct and buffered I/O from meeting in one page. */
static const char *open_direct(struct file *file, const struct file_facts *facts)
{
    struct statx status;
    bool told = statx(file->fd, "", AT_EMPTY_PATH, STATX_DIOALIGN, &status) == 0 &&
                (status.stx_mask & STATX_DIOALIGN);
    file->alignment = (uint32_t)sysconf(_SC_PAGESIZE);
    if (told)
        file->alignment = MAX(file->alignment, MAX(status.stx_dio_offset_align, status.stx_dio_mem_align));
    struct statfs system;
    if (S_ISREG(facts->mode) && fstatfs(file->fd, &system) == 0 && system.f_type == TMPFS_MAGIC)
        return "the file is in memory";
    if (file->borrowed)
        return "the daemon's user cannot open the file";
    if ((told && !status.stx_dio_offset_align) || (file->direct_fd = reopen(file->fd, facts, O_DIRECT)) < 0)
        return "the file system has no direct I/O for it";
    return NULL;
}

static int describe(struct region *region, const char *why_buffered)
{
    struct file *file = region->file;
    char name[PATH_MAX] = "", why[128];
    if (readlink(path_of(file->fd).text, name, sizeof(name) - 1) < 0)
        snprintf(name, sizeof(name), "a client's file");
    text_clean(name, sizeof(name), name);
    if (why_buffered)
        snprintf(why, sizeof(why), "buffered I/O only: %s", why_buffered);
    else
        snprintf(why, sizeof(why), "direct I/O for large aligned pieces where it pays, else buffered");
    free(region->why);
    region->why = strdup(why);
    file->name = strdup(name);
    return region->why && file->name ? 0 : -ENOMEM;
}

static int set_up(struct region *region, struct failure *failure)
{
    struct file *file = region->file;
    struct file_facts facts;
    int status = file_examine(file->fd, &facts, failure);
    if (status < 0 || (status = check_rights(file->fd, &facts, failure)) < 0 ||
        (status = own_description(file, &facts, failure)) < 0)
        return status;
    if (!range_fits(file->offset, region->size, INT64_MAX))
        return failure_set(failure, CAUSE_RANGE, "the region ends past the largest file; check its offset");
    enum cause cause = CAUSE_NO_MEMORY;
    if (describe(region, open_direct(file, &facts)) < 0 ||
        !(file->backlog = backlog_join(region->node->files, region->client, &cause)))
        return failure_set(failure, cause, "%s", cause_text(cause));
    file->lends = S_ISREG(facts.mode) && !file->borrowed && file_can_lend(file->fd);
    region->read_only |= !(facts.access & ACCESS_WRITE);
    region->write_only = !(facts.access & ACCESS_READ);
    region->ways = WAY_FILE;
    return 0;
}

int file_attach(struct region *region, int fd, uint64_t offset, struct failure *failure)
{
    if (!(region->file = malloc(sizeof(*region->file)))) {
        close(fd);
        return failure_set(failure, CAUSE_NO_MEMORY, "%s", cause_text(CAUSE_NO_MEMORY));
    }
    *region->file =
        (struct file){.fd = fd, .direct_fd = -1, .offset = offset, .sync_lock = PTHREAD_MUTEX_INITIALIZER};
    int status = set_up(region, failure);
    if (status < 0)
        file_detach(region);
    return status;
}

void file_detach(struct region *region)
{
    struct file *file = region->file;
    if (!file)
        return;
    if (file->backlog)
        backlog_leave(region->node->files, file->backlog);
    if (file->direct_fd >= 0)
        close(file->direct_fd);
    close(file->fd);
    free(file->name);
    free(file);
    region->file = NULL;
}
