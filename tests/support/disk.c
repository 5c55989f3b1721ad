#include "tests/support/disk.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/support/check.h"
#include "tests/support/cleanup.h"
#include "tests/support/pattern.h"
#include "tests/support/scratch.h"

static void close_fd(void *fd)
{
    close(*(int *)fd);
}

int disk_open(const char *path, int flags)
{
    int *fd = scoped_alloc(sizeof(*fd));
    *fd = (int)must_sys(open(path, flags | O_CLOEXEC, 0600));
    cleanup_add(close_fd, fd);
    return *fd;
}

void disk_fill(int fd, uint64_t size, uint64_t seed)
{
    uint8_t *block = scoped_alloc(MIB);
    for (uint64_t at = 0; at < size; at += MIB) {
        size_t bytes = MIN(MIB, size - at);
        pattern_fill(block, bytes, seed, at);
        require(must_sys(pwrite(fd, block, bytes, (off_t)at)) == (long)bytes);
    }
    cleanup_now(block);
}

const char *disk_new(uint64_t size, uint64_t seed)
{
    const char *path = scratch_path("data");
    uint64_t mark = cleanup_mark();
    disk_fill(disk_open(path, O_WRONLY | O_CREAT), size, seed);
    cleanup_to(mark);
    return path;
}

uint64_t disk_size(const char *path)
{
    struct stat status;
    must_sys(stat(path, &status));
    return (uint64_t)status.st_size;
}

void disk_expect(const char *path, uint64_t offset, uint64_t size, uint64_t seed, uint64_t position)
{
    uint64_t mark = cleanup_mark();
    int fd = disk_open(path, O_RDONLY);
    uint8_t *block = scoped_alloc(MIN(size + 1, MIB));
    for (uint64_t at = 0; at < size; at += MIB) {
        size_t bytes = MIN(MIB, size - at), got = must_sys(pread(fd, block, bytes, (off_t)(offset + at)));
        size_t same = pattern_match(block, got, seed, position + at);
        if (same < bytes)
            fail_because("%s ends or differs at offset %lu", path, offset + at + same);
    }
    cleanup_to(mark);
}

void disk_expect_all(const char *path, uint64_t size, uint64_t seed)
{
    require(disk_size(path) == size);
    disk_expect(path, 0, size, seed, 0);
}

gpurdma_region *disk_register(gpurdma_client *client, int fd, uint64_t offset, uint64_t size)
{
    gpurdma_region *region = NULL;
    must(gpurdma_register_file(client, fd, offset, size, &region));
    return region;
}

uint64_t peak_memory(pid_t pid)
{
    const char *line = strstr(file_text(scoped_text("/proc/%d/status", pid)), "VmHWM:");
    require(line);
    return strtoul(line + strlen("VmHWM:"), NULL, 10) * KIB;
}
