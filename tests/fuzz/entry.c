#include <fcntl.h>
#include <limits.h>
#include <sanitizer/common_interface_defs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/fuzz/fuzz.h"

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    (void)argc, (void)argv;
    fuzz_open();
    fuzz_sow();
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    fuzz_one(bytes, size);
    return 0;
}

void seed(const void *bytes, size_t size)
{
    static unsigned count;
    const char *folder = getenv("FUZZ_SEEDS");
    fuzz_one(bytes, size);
    if (!folder)
        return;
    char path[PATH_MAX];
    snprintf(path, sizeof(path), "%s/seed-%u", folder, count++);
    FILE *file = fopen(path, "we");
    invariant(file && fwrite(bytes, 1, size, file) == size && fclose(file) == 0);
}

/* The product's log is shut off with standard error, and the sanitizers have a descriptor of their own. */
void violated(const char *file, int line, const char *condition)
{
    char text[1024];
    snprintf(text, sizeof(text), "%s:%d: not true: %s", file, line, condition);
    __sanitizer_report_error_summary(text);
    abort();
}

void take(void *value, size_t value_size, const uint8_t **bytes, size_t *size)
{
    size_t taken = MIN(value_size, *size);
    memset(value, 0, value_size);
    memcpy(value, *bytes, taken);
    *bytes += taken;
    *size -= taken;
}

const char *as_file(const void *bytes, size_t size)
{
    static int fd = -1;
    static char path[32];
    if (fd < 0) {
        fd = memfd_create("input", MFD_CLOEXEC);
        invariant(fchmod(fd, 0600) == 0);
        snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
    }
    invariant(ftruncate(fd, (off_t)size) == 0 && pwrite(fd, bytes, size, 0) == (ssize_t)size);
    return path;
}
