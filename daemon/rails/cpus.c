#include "daemon/rails/cpus.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "daemon/rails/locality.h"
#include "daemon/rails/nics.h"

/* Of the CPUs that a daemon shares with its clients, it takes at most one in so many. */
#define SHARED_CPUS_EACH_THREAD 4

static const char *parse_cpu(const char *text, unsigned long *cpu)
{
    char *end;
    text += strspn(text, " ");
    *cpu = strtoul(text, &end, 10);
    return isdigit((unsigned char)*text) && *cpu < CPU_SETSIZE ? end + strspn(end, " ") : NULL;
}

bool cpus_parse(const char *text, cpu_set_t *cpus)
{
    CPU_ZERO(cpus);
    do {
        unsigned long first, last;
        if (!(text = parse_cpu(text, &first)))
            return false;
        last = first;
        if (*text == '-' && (!(text = parse_cpu(text + 1, &last)) || last < first))
            return false;
        while (first <= last)
            CPU_SET(first++, cpus);
    } while (*text && (*text != ',' || text++));
    return true;
}

static void engine_cpus(const struct node *node, cpu_set_t *cpus)
{
    const char *chosen = node->options.rails.engine_cpus;
    if (!(chosen && cpus_parse(chosen, cpus)) && sched_getaffinity(getpid(), sizeof(*cpus), cpus) < 0)
        memset(cpus, 0xff, sizeof(*cpus));
}

bool cpus_want_threads(const struct node *node)
{
    const struct rail_options *options = &node->options.rails;
    if (options->threads != THREADS_AUTO)
        return options->threads == THREADS_YES;
    cpu_set_t cpus;
    engine_cpus(node, &cpus);
    unsigned threads = 1 + MAX(MAX(interface_count(node), node->rail_count), 1); /* RDMA or TCP is busy */
    return (unsigned)CPU_COUNT(&cpus) >= threads * (options->engine_cpus ? 1 : SHARED_CPUS_EACH_THREAD);
}

int cpus_place_engine(struct node *node, struct failure *failure)
{
    cpu_set_t cpus;
    engine_cpus(node, &cpus);
    if (!node->options.rails.engine_cpus ||
        pthread_setaffinity_np(node->engine.thread, sizeof(cpus), &cpus) == 0)
        return 0;
    return failure_set(failure, CAUSE_INVALID,
                       "engine-cpus = %s names no CPU that the daemon may use; see lscpu, and AllowedCPUs=",
                       node->options.rails.engine_cpus);
}

static void cpus_of_rail(const struct node *node, unsigned rail, cpu_set_t *cpus)
{
    cpu_set_t near;
    engine_cpus(node, cpus);
    if (!locality_cpus(node->nics->locality, rail, &near))
        return;
    CPU_AND(&near, &near, cpus);
    if (CPU_COUNT(&near) > 1) /* the engine may be on one */
        *cpus = near;
}

void cpus_place_rail_thread(const struct node *node, unsigned rail, pthread_t thread)
{
    char name[16];
    cpu_set_t cpus;
    snprintf(name, sizeof(name), "rail %.10s", node->nics->at[rail].name);
    pthread_setname_np(thread, name);
    cpus_of_rail(node, rail, &cpus);
    pthread_setaffinity_np(thread, sizeof(cpus), &cpus);
}
