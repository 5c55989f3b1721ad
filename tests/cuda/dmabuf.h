/*
 * The CUDA double's dma-buf, for whoever plays the NIC. Needs only libc and _GNU_SOURCE.
 *
 *     if (double_dmabuf_is(fd) && double_dmabuf_map(fd, offset, length, &address) == 0)
 *         ... address holds bytes [offset, offset + length) of the GPU memory; fd may be closed ...
 *     double_dmabuf_unmap(address, length);
 *
 * The fd is a sealed memfd of the exported size, so lseek tells what it does on a real dma-buf. It holds no
 * GPU bytes, only a list of extents of the memfds that back them. A keeper process (keeper.c) holds those for
 * as long as the dma-buf is open or mapped anywhere, so they outlive cuMemFree and the exporter. The keeper
 * answers any user, on an abstract socket in the exporter's network namespace.
 */
#pragma once

#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define DOUBLE_DMABUF_MAGIC 0x3146554241444443ULL

/* At offset 0, followed by extents in order until they add up to size. */
struct double_dmabuf {
    uint64_t magic, size, keeper;
};

struct double_extent {
    uint64_t backing, offset, length;
};

static inline struct sockaddr_un double_keeper_address(uint64_t keeper)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    (void)snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "cuda-double-%016llx",
                   (unsigned long long)keeper);
    return address;
}

/* Receives a word and exactly count (1 or 2) fds. */
static inline int double_receive_fds(int link, uint64_t *word, int *fds, size_t count)
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(2 * sizeof(int))];
    struct iovec data = {word, sizeof *word};
    struct msghdr message = {
        .msg_iov = &data, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
    if (TEMP_FAILURE_RETRY(recvmsg(link, &message, MSG_CMSG_CLOEXEC)) <= 0)
        return -ENOENT;
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    if (!header || header->cmsg_len != CMSG_LEN(count * sizeof(int)))
        return -EMFILE;
    memcpy(fds, CMSG_DATA(header), count * sizeof(int));
    return 0;
}

/* Returns an fd of the backing memfd, or a negative errno. */
static inline int double_keeper_fetch(uint64_t keeper, uint64_t backing)
{
    struct sockaddr_un address = double_keeper_address(keeper);
    int link = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (link < 0)
        return -errno;
    int fd = -1;
    int error = -ENOENT;
    if (TEMP_FAILURE_RETRY(connect(link, (struct sockaddr *)&address, sizeof address)) == 0 &&
        send(link, &backing, sizeof backing, MSG_NOSIGNAL) > 0)
        error = double_receive_fds(link, &backing, &fd, 1);
    close(link);
    return error ? error : fd;
}

static inline bool double_dmabuf_read(int fd, struct double_dmabuf *dmabuf)
{
    return pread(fd, dmabuf, sizeof *dmabuf, 0) == sizeof *dmabuf && dmabuf->magic == DOUBLE_DMABUF_MAGIC;
}

static inline bool double_dmabuf_is(int fd)
{
    struct double_dmabuf dmabuf;
    return double_dmabuf_read(fd, &dmabuf);
}

/* Maps the dma-buf's pages [first, end) at view. */
static inline int double_dmabuf_map_pages(int fd, uint64_t keeper, uint64_t first, uint64_t end, char *view)
{
    struct double_extent extent;
    off_t entry = sizeof(struct double_dmabuf);
    for (uint64_t start = 0; start < end; start += extent.length, entry += sizeof extent) {
        if (pread(fd, &extent, sizeof extent, entry) != sizeof extent || !extent.length)
            return -EINVAL;
        uint64_t from = start > first ? start : first;
        uint64_t to = start + extent.length < end ? start + extent.length : end;
        if (from >= to)
            continue;
        int backing = double_keeper_fetch(keeper, extent.backing);
        if (backing < 0)
            return backing;
        void *mapped = mmap(view + (from - first), to - from, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
                            backing, (off_t)(extent.offset + from - start));
        close(backing);
        if (mapped == MAP_FAILED)
            return -ENOMEM;
    }
    return 0;
}

static inline void double_dmabuf_unmap(void *address, size_t length)
{
    size_t page = (size_t)getpagesize();
    size_t lead = (uintptr_t)address % page;
    munmap((char *)address - lead, lead + length + page);
}

/* Any byte range; *address shares offset's page offset. -EINVAL beyond the dma-buf's size, as in the kernel.
 */
static inline int double_dmabuf_map(int fd, uint64_t offset, size_t length, void **address)
{
    struct double_dmabuf dmabuf;
    if (!double_dmabuf_read(fd, &dmabuf) || !length || offset > dmabuf.size || length > dmabuf.size - offset)
        return -EINVAL;
    uint64_t page = (uint64_t)getpagesize();
    uint64_t first = offset / page * page;
    uint64_t end = (offset + length + page - 1) / page * page;

    /* The extra page stays a mapping of fd itself: it is a guard, and it keeps the dma-buf open. */
    char *view = mmap(NULL, end - first + page, PROT_NONE, MAP_PRIVATE, fd, 0);
    if (view == MAP_FAILED)
        return -ENOMEM;
    int error = double_dmabuf_map_pages(fd, dmabuf.keeper, first, end, view);
    if (error) {
        munmap(view, end - first + page);
        return error;
    }
    *address = view + (offset - first);
    return 0;
}
