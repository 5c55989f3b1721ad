#include "tests/support/check.h"

#include <errno.h>
#include <gpurdma.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tests/support/process.h"
#include "tests/support/scratch.h"

static _Thread_local void (*failure_handler)(void);

void set_failure_handler(void (*handler)(void))
{
    failure_handler = handler;
}

void fail_at(const char *file, int line, const char *format, ...)
{
    va_list arguments;
    fflush(stdout);
    fprintf(stderr, "%s:%d: ", file, line);
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    if (failure_handler)
        failure_handler();
    processes_show_logs();
    scratch_remove();
    _exit(1);
}

static const char *result_name(int result)
{
    const char *name = result < 0 ? strerrorname_np(-result) : "success";
    return name ? name : "an unknown error";
}

int must_at(const char *file, int line, const char *call, int result)
{
    if (result < 0)
        fail_at(file, line, "%s gave %s (last error: %s)", call, result_name(result), gpurdma_last_error());
    return result;
}

void must_fail_at(const char *file, int line, const char *call, int error, int result)
{
    if (result != -error)
        fail_at(file, line, "%s gave %s, not %s (last error: %s)", call, result_name(result),
                result_name(-error), gpurdma_last_error());
}

long must_sys_at(const char *file, int line, const char *call, long result)
{
    if (result < 0)
        fail_at(file, line, "%s: %s", call, strerror(errno));
    return result;
}

void *must_alloc(size_t size)
{
    void *memory = calloc(1, size ? size : 1);
    if (!memory)
        fail_because("out of memory for %zu bytes", size);
    return memory;
}

void sleep_ms(uint64_t milliseconds)
{
    struct timespec left = {(time_t)(milliseconds / 1000), (long)(milliseconds % 1000 * MILLISECOND)};
    while (nanosleep(&left, &left) < 0 && errno == EINTR) {
    }
}

uint64_t ms_since(uint64_t clock_now_then)
{
    return (clock_now() - clock_now_then) / MILLISECOND;
}

void wait_a_little(const char *file, int line, const char *condition, uint64_t began, uint64_t limit_ms)
{
    uint64_t waited = ms_since(began);
    if (waited > limit_ms)
        fail_at(file, line, "still not true after %lu ms: %s", waited, condition);
    sleep_ms(MIN(1 + waited / 8, 50));
}

void expect_text_at(const char *file, int line, const char *text, const char *part)
{
    if (!strstr(text, part))
        fail_at(file, line, "\"%s\" does not say \"%s\"", text, part);
}
