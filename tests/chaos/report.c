#include "tests/chaos/report.h"

#include <sys/stat.h>

#define FAULTS_SHOWN 40U

static const char *kept_path(const char *name)
{
    const char *folder = beside_program("../chaos");
    mkdir(folder, 0755);
    return scoped_text("%s/%s", folder, name);
}

static FILE *create(const char *path)
{
    FILE *file = fopen(path, "we");
    require(file);
    return file;
}

static void print_summary(FILE *file, const struct board *board, const struct havoc *havoc, uint64_t seconds)
{
    fprintf(file, "seed %lu: %u faults in %lu s\n", board->seed, board->fault_count, seconds);
    for (unsigned kind = 0; kind < FAULT_KINDS; kind++)
        fprintf(file, "%10lu %s\n", havoc_count(havoc, kind), fault_names[kind]);
    fprintf(file, "verified:\n");
    for (unsigned kind = 0; kind < WORK_KINDS; kind++)
        fprintf(file, "%10lu %s\n", board->work[kind], work_names[kind]);
    fprintf(file, "%10lu MiB in copies and messages\n", board->bytes / MIB);
    fprintf(file, "%10lu errors that faults explain\n", board->errors_explained);
    fprintf(file, "%10lu requests that a silent peer ended in time\n", board->silences_reported);
}

void report_success(const struct cluster *cluster, const struct havoc *havoc, uint64_t seconds)
{
    FILE *file = create(kept_path("summary"));
    print_summary(file, cluster->board, havoc, seconds);
    fclose(file);
    print_summary(stdout, cluster->board, havoc, seconds);
}

static void print_faults(FILE *file, struct board *board, unsigned most, uint64_t now)
{
    unsigned count = board->fault_count;
    fprintf(file, "the latest of %u faults until the failure at %.3f s:\n", count, board_seconds(board, now));
    for (unsigned i = count - MIN(count, most); i < count; i++) {
        const struct fault *fault = board_fault(board, i);
        fprintf(file, "%9.3f to %9.3f  node %u: %s", board_seconds(board, fault->began),
                board_seconds(board, fault->ended ?: now), fault->node, fault_names[fault->kind]);
        if (fault->life)
            fprintf(file, ", worker %u", fault->life);
        fputc('\n', file);
    }
}

static void keep_state(const struct daemon *daemon, const char *path)
{
    FILE *file = create(path);
    for (const char *const *verb = WORDS("status", "peers", "clients", "transfers", "recent"); *verb; verb++)
        fputs(daemon_ctl(daemon, WORDS(*verb)).out, file);
    fclose(file);
}

void report_failure(const struct cluster *cluster)
{
    struct board *board = cluster->board;
    uint64_t now = clock_now();
    const char *folder = kept_path(scoped_text("seed-%lu", board->seed));
    mkdir(folder, 0755);
    print_faults(stderr, board, FAULTS_SHOWN, now);
    FILE *file = create(scoped_text("%s/faults", folder));
    print_faults(file, board, FAULTS_KEPT, now);
    fclose(file);
    for (unsigned i = 0; i < NODES; i++) {
        const struct daemon *daemon = cluster->nodes[i].daemon;
        run_program(WORDS("cp", daemon->process->log, scoped_text("%s/node%u.log", folder, i)), NULL);
        fprintf(stderr, "node %u is process %d at %s\n", i, daemon->pid, board->addresses[i]);
    }
    for (unsigned i = 0; i < NODES; i++) {
        const struct daemon *daemon = cluster->nodes[i].daemon;
        if (process_has_ended(daemon->process))
            continue;
        thaw(daemon->pid);
        keep_state(daemon, scoped_text("%s/node%u.state", folder, i));
    }
    fprintf(stderr, "the seed is %lu; the faults and the daemons' logs are in %s\n", board->seed, folder);
}
