#include "tests/support/census.h"

#include <dirent.h>
#include <limits.h>
#include <malloc.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tests/support/check.h"
#include "tests/support/cleanup.h"
#include "tests/support/scratch.h"

#define STEADY_MS 100

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define COUNTS_MEMORY false
#else
#define COUNTS_MEMORY true
#endif

static unsigned count_descriptors(pid_t pid, const char *text, FILE *list)
{
    char path[32];
    snprintf(path, sizeof(path), "/proc/%d/fd", pid);
    DIR *folder = opendir(path);
    unsigned count = 0;
    require(folder);
    for (struct dirent *entry; (entry = readdir(folder));) {
        char target[PATH_MAX] = {0};
        if (readlinkat(dirfd(folder), entry->d_name, target, sizeof(target) - 1) < 0 ||
            strncmp(target, text, strlen(text)) != 0)
            continue;
        count++;
        if (list)
            fprintf(list, "descriptor %s: %s\n", entry->d_name, target);
    }
    closedir(folder);
    return count;
}

unsigned descriptors_named(pid_t pid, const char *text)
{
    return count_descriptors(pid, text, NULL);
}

static void count_mappings(pid_t pid, struct census *census, FILE *list)
{
    char *rest = file_text(scoped_text("/proc/%d/maps", pid));
    for (const char *line; (line = strsep(&rest, "\n"));) {
        const char *rights = strchr(line, ' ');
        if (!rights || rights[4] != 's')
            continue;
        census->shared_mappings++;
        if (list)
            fprintf(list, "mapping %s\n", line);
    }
}

static struct census take(pid_t pid, FILE *list)
{
    uint64_t mark = cleanup_mark();
    struct census census = {.descriptors = count_descriptors(pid, "", list),
                            .sockets = descriptors_named(pid, "socket:")};
    count_mappings(pid, &census, list);
    const char *line = strstr(file_text(scoped_text("/proc/%d/status", pid)), "RssAnon:");
    require(line);
    census.private_bytes = strtoull(line + strlen("RssAnon:"), NULL, 10) * KIB;
    cleanup_to(mark);
    return census;
}

size_t heap_in_use(void)
{
    struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}

struct census census_take(pid_t pid)
{
    return take(pid, NULL);
}

static bool is_within(const struct census *now, const struct census *before, uint64_t more_bytes)
{
    return now->sockets <= before->sockets && now->descriptors <= before->descriptors &&
           now->shared_mappings <= before->shared_mappings &&
           (!COUNTS_MEMORY || now->private_bytes <= before->private_bytes + more_bytes);
}

static bool is_idle(const struct daemon *daemon)
{
    uint64_t mark = cleanup_mark(), held = 0;
    json_t *status = daemon_report(daemon, "status");
    for (const char *const *name =
             WORDS("clients", "regions", "grants", "requests_in_flight", "staging.in_use_bytes");
         *name; name++)
        held += json_number_at(status, *name);
    cleanup_to(mark);
    return held == 0;
}

static bool is_steady(pid_t pid, struct census *census)
{
    struct census earlier = census_take(pid);
    sleep_ms(STEADY_MS);
    *census = census_take(pid);
    return is_within(census, &earlier, 0) && is_within(&earlier, census, 0);
}

struct census census_of_steady(pid_t pid)
{
    struct census census;
    wait_until(is_steady(pid, &census));
    return census;
}

struct census census_of_idle_daemon(const struct daemon *daemon)
{
    wait_until(is_idle(daemon));
    return census_of_steady(daemon->pid);
}

static const char *describe(const struct census *census)
{
    return scoped_text("%u descriptors with %u sockets, %u shared mappings and %lu KiB", census->descriptors,
                       census->sockets, census->shared_mappings, census->private_bytes / KIB);
}

void census_await(pid_t pid, const struct census *before, uint64_t more_bytes)
{
    for (uint64_t began = clock_now(); ms_since(began) < PATIENCE_MS / 2; sleep_ms(STEADY_MS)) {
        struct census now = census_take(pid);
        if (is_within(&now, before, more_bytes))
            return;
    }
    struct census now = take(pid, stderr);
    fail_because("process %d had %s, and now has %s", pid, describe(before), describe(&now));
}
