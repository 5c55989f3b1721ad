#include "tests/support/jam.h"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tests/support/check.h"
#include "tests/support/cleanup.h"

/* A write from a page that never arrives keeps the file's lock, so that every other write waits. */
struct jam {
    int fd, faults;
    void *page;
    pthread_t thread;
};

static void *write_from_missing_page(void *argument)
{
    const struct jam *jam = argument;
    require(pwrite(jam->fd, jam->page, 1, 0) == 1);
    return NULL;
}

static void jam_end(void *argument)
{
    struct jam *jam = argument;
    close(jam->faults);
    pthread_join(jam->thread, NULL);
    munmap(jam->page, getpagesize());
}

const char *jam_problem(void)
{
    int faults = (int)syscall(SYS_userfaultfd, O_CLOEXEC);
    if (faults < 0)
        return "userfaultfd is not allowed";
    close(faults);
    return NULL;
}

struct jam *jam_start(int fd)
{
    struct jam *jam = scoped_alloc(sizeof(*jam));
    *jam = (struct jam){.fd = fd, .faults = (int)syscall(SYS_userfaultfd, O_CLOEXEC)};
    must_sys(jam->faults);
    jam->page = mmap(NULL, getpagesize(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct uffdio_register watch = {{(uintptr_t)jam->page, getpagesize()}, UFFDIO_REGISTER_MODE_MISSING, 0};
    struct uffd_msg fault;
    must_sys(ioctl(jam->faults, UFFDIO_API, &(struct uffdio_api){.api = UFFD_API}));
    must_sys(ioctl(jam->faults, UFFDIO_REGISTER, &watch));
    must(-pthread_create(&jam->thread, NULL, write_from_missing_page, jam));
    cleanup_add(jam_end, jam);
    must_sys(read(jam->faults, &fault, sizeof(fault)));
    return jam;
}

unsigned file_threads(const struct daemon *daemon)
{
    const char *command = scoped_text("cat /proc/%d/task/*/comm | grep -cx file", daemon->pid);
    return strtoul(run_program(WORDS("sh", "-c", command), NULL).out, NULL, 10);
}
