#include "daemon/channels/file/loan.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "daemon/memory/staging.h"

/* A user's pipes hold 64 MiB in all by default, and TCP connections need theirs. */
#define LOANS_MAX 16U
#define LOAN_BYTES_MIN (64 * KIB)

void loan_allow(struct node *node, struct loan *loan)
{
    loan->allowed = node->loans < LOANS_MAX;
    node->loans += loan->allowed;
}

void loan_end(struct node *node, struct loan *loan)
{
    if (loan->has_pipe)
        close(loan->pipe);
    node->loans -= loan->allowed;
    *loan = (struct loan){0};
}

/* Elsewhere, as with FUSE, a lent page can go stale, and the engine would wait for the file to send it. */
bool file_can_lend(int fd)
{
    static const uint32_t local[] = {EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC, TMPFS_MAGIC};
    struct statfs system;
    if (fstatfs(fd, &system) < 0)
        return false;
    for (size_t i = 0; i < ARRAY_SIZE(local); i++)
        if ((uint32_t)system.f_type == local[i])
            return true;
    return false;
}

void loan_make(struct loan *loan, int fd, uint64_t position, uint64_t bytes)
{
    int ends[2];
    if (bytes < LOAN_BYTES_MIN || pipe2(ends, O_CLOEXEC | O_NONBLOCK) < 0)
        return;
    loan->pipe = ends[0];
    loan->has_pipe = true;
    if (fcntl(ends[1], F_SETPIPE_SZ, (int)MIN(2 * bytes, POOL_SLOT_BYTES)) > 0) {
        ssize_t lent = splice(fd, &(loff_t){(loff_t)position}, ends[1], NULL, bytes, SPLICE_F_NONBLOCK);
        loan->bytes = (uint32_t)MAX(lent, 0);
    }
    close(ends[1]);
}
