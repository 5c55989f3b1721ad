/* What the shim tells the test: violations and counters. */
#include "tests/vm/shim/shim.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void append_line(const char *variable, const char *line)
{
    const char *path = getenv(variable);
    if (!path)
        return;
    int fd = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
    if (fd < 0 || dprintf(fd, "%s\n", line) < 0) {
        perror(path);
        abort();
    }
    close(fd);
}

void violation(const char *format, ...)
{
    char line[512];
    int used = snprintf(line, sizeof line, "VERBS VIOLATION in %.64s[%d]: ", program_invocation_short_name,
                        getpid());
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line + used, sizeof line - used, format, arguments);
    va_end(arguments);
    fprintf(stderr, "%s\n", line);
    append_line("CUDA_DOUBLE_VIOLATIONS", line);
}

void report_counters(const struct pair *pair)
{
    char line[512];
    snprintf(line, sizeof line,
             "{\"pid\": %d, \"requests\": %" PRIu64 ", \"chains\": %" PRIu64 ", \"writes\": %" PRIu64
             ", \"reads\": %" PRIu64 ", \"writes_without_read\": %" PRIu64
             ", \"completions_before_flush\": %" PRIu64 ", \"rail_thread_bytes\": %" PRIu64
             ", \"rail_thread_completions\": %" PRIu64 ", \"broken\": %d}",
             getpid(), pair->send.posted, pair->count.chains, pair->count.writes, pair->count.reads,
             pair->count.writes_without_read, pair->count.completions_before_flush,
             pair->count.rail_thread_bytes, pair->count.rail_thread_completions, pair->broken);
    append_line("VERBS_SHIM_COUNTERS", line);
}

void *must_allocate(size_t count, size_t size)
{
    void *memory = calloc(count ? count : 1, size);
    if (!memory)
        abort();
    return memory;
}
