/* What every entry point does first, and how the double reports. */
#include "tests/cuda/graph.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <time.h>
#include <unistd.h>

#define LINE_SIZE 400

struct process process = {.lock = PTHREAD_MUTEX_INITIALIZER, .progress = PTHREAD_COND_INITIALIZER};
__thread bool in_host_function;

/* One write a line, so that the lines of several processes stay whole. */
static void append(const char *path, const char *line)
{
    int fd = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
    if (fd < 0 || write(fd, line, strlen(line)) < 0)
        fprintf(stderr, "cuda double: cannot append to %s: %s\n", path, strerror(errno));
    if (fd >= 0)
        close(fd);
}

#define FORMAT_INTO(text, format)                                                                            \
    do {                                                                                                     \
        va_list arguments;                                                                                   \
        va_start(arguments, format);                                                                         \
        vsnprintf(text, sizeof(text), format, arguments);                                                    \
        va_end(arguments);                                                                                   \
    } while (0)

void violation(const char *format, ...)
{
    char text[LINE_SIZE / 2];
    char line[LINE_SIZE];
    FORMAT_INTO(text, format);
    snprintf(line, sizeof line, "cuda double: VIOLATION in %.64s[%d]: %s\n", program_invocation_short_name,
             getpid(), text);
    fputs(line, stderr);
    if (settings()->violations)
        append(settings()->violations, line);
}

void trace(const char *format, ...)
{
    if (!settings()->trace)
        return;
    char text[LINE_SIZE / 2];
    char line[LINE_SIZE];
    FORMAT_INTO(text, format);
    snprintf(line, sizeof line, "%llu %d %s\n", (unsigned long long)now_us(), getpid(), text);
    append(settings()->trace, line);
}

void die(const char *format, ...)
{
    char text[LINE_SIZE];
    FORMAT_INTO(text, format);
    fprintf(stderr, "cuda double: %s\n", text);
    abort();
}

void *allocate(size_t size)
{
    void *memory = calloc(1, size);
    if (!memory)
        die("out of memory");
    return memory;
}

uint64_t random_id(void)
{
    uint64_t id;
    if (getrandom(&id, sizeof id, GRND_INSECURE) != sizeof id)
        die("getrandom: %s", strerror(errno));
    return id;
}

uint64_t now_us(void)
{
    return clock_now() / MICROSECOND;
}

void pause_unlocked(uint64_t microseconds)
{
    if (!microseconds)
        return;
    struct timespec left = {(time_t)(microseconds / 1000000), (long)(microseconds % 1000000 * 1000)};
    pthread_mutex_unlock(&process.lock);
    while (nanosleep(&left, &left) && errno == EINTR)
        continue;
    pthread_mutex_lock(&process.lock);
}

static CUresult unmet(enum need need)
{
    if (need >= NEED_INIT && !process.initialised)
        return CUDA_ERROR_NOT_INITIALIZED;
    if (need >= NEED_NO_FAULT && process.fault)
        return process.fault;
    if (need >= NEED_CONTEXT && !current_context())
        return CUDA_ERROR_INVALID_CONTEXT;
    if (need >= NEED_CONTEXT && !current_context()->retains)
        return CUDA_ERROR_CONTEXT_IS_DESTROYED;
    return CUDA_SUCCESS;
}

struct call call_enter(const char *function, enum need need)
{
    size_t length = strcspn(function, "_"); /* without its _v2 */
    if (process.forked)                     /* the lock may be held by a thread that the child lacks */
        return (struct call){.refusal = CUDA_ERROR_NOT_INITIALIZED};
    if (in_host_function) {
        violation("%s called from a host function", function);
        return (struct call){.refusal = CUDA_ERROR_NOT_PERMITTED};
    }
    trace("%.*s", (int)length, function);
    pthread_mutex_lock(&process.lock);
    CUresult refusal = unmet(need) ?: capture_check_call(function, length);
    CUresult injected = refusal ? CUDA_SUCCESS : injected_failure(function, length);
    if (strstr(function, "Synchronize"))
        return (struct call){.refusal = refusal, .late = injected, .locked = true};
    return (struct call){.refusal = refusal ?: injected, .locked = true};
}

void call_leave(struct call *call)
{
    if (!call->locked)
        return;
    turns_count_objects();
    pthread_mutex_unlock(&process.lock);
}
