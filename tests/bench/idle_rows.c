/* What a daemon costs while nothing happens. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "tests/bench/nodes.h"
#include "tests/support/check.h"
#include "tests/support/cleanup.h"
#include "tests/support/scratch.h"

#define CLIENTS 100
#define WATCH_MS 1000

/* Each client has a region and has made a copy, so that what is set up on first use counts. */
static void *prepare(const struct series *series)
{
    struct rlimit files;
    (void)series;
    must_sys(getrlimit(RLIMIT_NOFILE, &files));
    files.rlim_cur = files.rlim_max;
    must_sys(setrlimit(RLIMIT_NOFILE, &files));
    struct daemon *daemon = daemon_start(NULL);
    for (int i = 0; i < CLIENTS; i++) {
        struct buffer *buffer = buffer_new(client_open(daemon), MEMORY_SHARED, 4 * KIB, 1);
        must(copy_now(buffer->client, buffer->region, 0, buffer->region, KIB, KIB, NULL));
    }
    require(daemon_number(daemon, "clients") >= CLIENTS);
    return daemon;
}

uint64_t processor_time(pid_t pid)
{
    clockid_t clock;
    struct timespec used;
    require(clock_getcpuclockid(pid, &clock) == 0);
    must_sys(clock_gettime(clock, &used));
    return used.tv_sec * SECOND + used.tv_nsec;
}

static double measure_processor(const struct series *series)
{
    const struct daemon *daemon = series->rig;
    uint64_t began = clock_now(), before = processor_time(daemon->pid);
    sleep_ms(WATCH_MS);
    return 100.0 * (double)(processor_time(daemon->pid) - before) / (double)(clock_now() - began);
}

static uint64_t field(const char *line, const char *name)
{
    return strncmp(line, name, strlen(name)) == 0 ? strtoul(line + strlen(name), NULL, 10) : 0;
}

/* All that is resident, libraries included, but for the pages of shared mappings that a client maps too. */
static double measure_memory(const struct series *series)
{
    const struct daemon *daemon = series->rig;
    char *lines = file_text(scoped_text("/proc/%d/smaps", daemon->pid)), permissions[5] = "";
    uint64_t kibibytes = 0;
    for (const char *line; (line = strsep(&lines, "\n"));) {
        if (sscanf(line, "%*[0-9a-f]-%*[0-9a-f] %4s", permissions) == 1)
            continue;
        kibibytes += permissions[3] == 's' ? field(line, "Private_Clean:") + field(line, "Private_Dirty:")
                                           : field(line, "Rss:");
    }
    require(kibibytes > 0);
    return (double)kibibytes / KIB;
}

static const struct row rows[] = {
    {"idle daemon, 100 clients: share of a core", PERCENT, ON_HOST, 1, NULL, NULL, prepare,
     measure_processor},
    {"idle daemon, 100 clients: own memory", MEBIBYTES, ON_HOST, 32, NULL, NULL, prepare, measure_memory},
};

const struct rows idle_rows = {rows, ARRAY_SIZE(rows)};
