#include "proto/file.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

static unsigned access_of(int flags)
{
    switch (flags & (O_ACCMODE | O_PATH)) {
    case O_RDONLY:
        return ACCESS_READ;
    case O_WRONLY:
        return ACCESS_WRITE;
    case O_RDWR:
        return ACCESS_READ | ACCESS_WRITE;
    default:
        return 0;
    }
}

int file_examine(int fd, struct file_facts *facts, struct failure *failure)
{
    struct stat status;
    int flags = fcntl(fd, F_GETFL);
    if (flags < 0)
        return failure_set(failure, CAUSE_INVALID, "descriptor %d is not open; pass one from open(2)", fd);
    if (fstat(fd, &status) < 0)
        return failure_set(failure, CAUSE_FILE_FAILED, "cannot examine the file: %m; check its file system");
    if (!S_ISREG(status.st_mode) && !S_ISBLK(status.st_mode))
        return failure_set(failure, CAUSE_INVALID,
                           "it is neither a regular file nor a block device; copy it through memory");
    struct file_facts found = {flags,         access_of(flags), status.st_mode, (uint64_t)status.st_size,
                               status.st_dev, status.st_ino};
    if (!found.access)
        return failure_set(failure, CAUSE_INVALID,
                           "the descriptor allows neither reading nor writing; open the file without O_PATH");
    if (flags & O_APPEND)
        return failure_set(failure, CAUSE_INVALID,
                           "the descriptor can only write at the file's end; open the file without O_APPEND");
    if (S_ISBLK(status.st_mode)) {
        found.device = status.st_rdev;
        found.inode = 0;
        if (ioctl(fd, BLKGETSIZE64, &found.size) < 0)
            return failure_set(failure, CAUSE_FILE_FAILED,
                               "cannot get the device's size: %m; check the device");
    }
    *facts = found;
    return 0;
}
