#include "proto/shm.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <linux/magic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

#define HUGE_PAGE (2 * MIB)

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23 /* Linux 5.14 */
#endif
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* Linux 6.1 */
#endif

int shm_create(const char *name, uint64_t size)
{
    if (size > INT64_MAX)
        return -ENOMEM;
    int fd = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd < 0)
        return -errno;
    if (ftruncate(fd, (off_t)size) || fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL)) {
        int error = -errno;
        close(fd);
        return error;
    }
    return fd;
}

bool shm_is_safe(int fd, uint64_t offset, uint64_t size)
{
    /* The seal comes first: only then is the size final, and the file none whose stat could block. A
     * hugetlbfs memfd is refused, because a hole punched in it raises SIGBUS once the pool is empty. */
    int seals = fcntl(fd, F_GET_SEALS);
    struct statfs filesystem;
    struct stat status;
    return seals >= 0 && (seals & F_SEAL_SHRINK) && !fstatfs(fd, &filesystem) &&
           filesystem.f_type == TMPFS_MAGIC && !fstat(fd, &status) &&
           range_fits(offset, size, status.st_size);
}

static size_t page_size(void)
{
    return sysconf(_SC_PAGESIZE);
}

/* Reserves addresses that agree with the file offset modulo the huge page size. */
static void *reserve_aligned(uint64_t offset, size_t size)
{
    char *area = mmap(NULL, size + HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (area == MAP_FAILED)
        return NULL;
    size_t before = (offset - (uintptr_t)area) % HUGE_PAGE;
    if (before)
        munmap(area, before);
    munmap(area + before + size, HUGE_PAGE - before);
    return area + before;
}

void *shm_map(int fd, uint64_t offset, uint64_t size)
{
    if (offset % page_size() || size > PTRDIFF_MAX) {
        errno = size > PTRDIFF_MAX ? ENOMEM : EINVAL;
        return NULL;
    }
    size = roundup(size, page_size());
    void *place = NULL;
    if (size >= HUGE_PAGE) {
        place = reserve_aligned(offset, size);
        if (!place)
            return NULL;
    }
    void *address =
        mmap(place, size, PROT_READ | PROT_WRITE, MAP_SHARED | (place ? MAP_FIXED : 0), fd, offset);
    if (address != MAP_FAILED && !madvise(address, size, MADV_DONTFORK))
        return address;
    int error = errno;
    if (place || address != MAP_FAILED)
        munmap(place ? place : address, size);
    errno = error;
    return NULL;
}

static int populate(char *address, size_t size)
{
    if (!TEMP_FAILURE_RETRY(madvise(address, size, MADV_POPULATE_WRITE)))
        return 0;
    if (errno != EINVAL)
        return errno == EFAULT ? -ENOMEM : -errno;
    if (!madvise(NULL, 0, MADV_POPULATE_WRITE))
        return -EINVAL; /* the kernel knows the advice, so the mapping is at fault */
    for (size_t at = 0; at < size; at += page_size())
        __atomic_fetch_or(address + at, 0, __ATOMIC_RELAXED);
    return 0;
}

/* Collapsing works whatever the system's setting for shared memory, but skips a range that has no page yet.
 * It ends at the first refusal, since the kernel then lacks either the advice or free huge pages. */
static void collapse(char *address, size_t size)
{
    for (size_t at = -(uintptr_t)address % HUGE_PAGE; at + HUGE_PAGE <= size; at += HUGE_PAGE) {
        if (populate(address + at, 1))
            return;
        if (madvise(address + at, HUGE_PAGE, MADV_COLLAPSE) && errno != EAGAIN)
            return;
    }
}

int shm_commit(void *address, uint64_t size)
{
    collapse(address, size);
    return populate(address, size);
}

void futex_wait(uint32_t *word, uint32_t expected, uint64_t timeout_ns)
{
    struct timespec timeout = {.tv_sec = timeout_ns / SECOND, .tv_nsec = timeout_ns % SECOND};
    syscall(SYS_futex, word, FUTEX_WAIT, expected, timeout_ns == UINT64_MAX ? NULL : &timeout, NULL, 0);
}

void futex_wake_all(uint32_t *word)
{
    syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

void random_fill(void *buffer, size_t size)
{
    for (size_t done = 0; done < size;) {
        ssize_t got = TEMP_FAILURE_RETRY(getrandom((char *)buffer + done, size - done, 0));
        if (got < 0)
            abort(); /* going on would hand out secrets that can be guessed */
        done += got;
    }
}
