/* Verified work on four nodes while processes are killed and frozen and links are cut; docs/testing.md says
 * how that checks each promise. $CHAOS_SECONDS and $CHAOS_SEED choose the run. The seed gives the faults and
 * the work, but not how they fall together in time. With $CHAOS_HOLD, a failed run waits for a debugger. */
#include "tests/chaos/report.h"
#include "tests/support/census.h"

#define TICK_MS 10
#define FAULT_GAP_MS 3200 /* at most */
#define CALM_WORK 10      /* of each kind */
/* Beyond what a daemon had after its first work: buffers that have grown, its memory of revoked tokens, and
 * what malloc keeps. */
#define MEMORY_KEPT (12 * MIB)

struct daemon_census {
    struct census daemon, agent;
};

static const struct cluster *failing_cluster;

static uint64_t setting(const char *name, uint64_t otherwise)
{
    const char *text = getenv(name);
    return text && *text ? strtoull(text, NULL, 10) : otherwise;
}

static void on_failure(void)
{
    set_failure_handler(NULL);
    report_failure(failing_cluster);
    if (getenv("CHAOS_HOLD"))
        pause();
    fail();
}

static bool is_expected(const struct board *board, enum work kind)
{
    return kind != WORK_GPU || board->has_gpu;
}

static void tick(struct cluster *cluster, struct havoc *havoc)
{
    sleep_ms(TICK_MS);
    cluster_tend(cluster);
    havoc_tend(havoc);
}

/* Returns once every kind of work has succeeded some more, with no fault under way. */
static void work_calmly(struct cluster *cluster, struct havoc *havoc)
{
    struct board *board = cluster->board;
    while (havoc_tend(havoc))
        tick(cluster, havoc);
    uint64_t goals[WORK_KINDS], began = clock_now();
    for (unsigned kind = 0; kind < WORK_KINDS; kind++)
        goals[kind] = is_expected(board, kind) ? board->work[kind] + CALM_WORK : 0;
    for (unsigned kind = 0; kind < WORK_KINDS; kind++) {
        for (; board->work[kind] < goals[kind]; tick(cluster, havoc))
            if (ms_since(began) > PATIENCE_MS)
                fail_because("even without faults, too few %s succeed", work_names[kind]);
    }
}

static void work_amid_faults(struct cluster *cluster, struct havoc *havoc, uint64_t seconds)
{
    uint64_t *random = &cluster->random;
    for (uint64_t end = clock_now() + seconds * SECOND, next = 0; clock_now() < end; tick(cluster, havoc)) {
        if (clock_now() < next)
            continue;
        /* One in three follows hard on the last, and so meets the work that is held up or is being repeated.
         */
        next = clock_now() +
               random_below(random, one_in(random, 3) ? FAULT_GAP_MS / 8 : FAULT_GAP_MS) * MILLISECOND;
        havoc_strike(havoc);
    }
}

static void expect_enough(const struct board *board, uint64_t seconds)
{
    for (unsigned kind = 0; kind < WORK_KINDS; kind++)
        if (is_expected(board, kind) && board->work[kind] < 2 * CALM_WORK + seconds / 2)
            fail_because("only %lu %s have succeeded in %lu s", board->work[kind], work_names[kind], seconds);
    if (board->fault_count < seconds * 1000 / 1800)
        fail_because("only %u faults have struck in %lu s", board->fault_count, seconds);
}

/* Makes what a daemon makes on first need and then keeps: its links, their pipes, its pool, its agent and
 * that one's contexts. */
static void use_every_link(const struct cluster *cluster)
{
    uint64_t mark = cleanup_mark();
    struct buffer *hosts[NODES], *gpus[NODES];
    for (unsigned i = 0; i < NODES; i++) {
        gpurdma_client *client = client_open(cluster->nodes[i].daemon);
        hosts[i] = buffer_new(client, MEMORY_SHARED, 256 * KIB, 1);
        gpus[i] = buffer_new(client, cluster->board->has_gpu ? MEMORY_GPU : MEMORY_MALLOC, 256 * KIB, 1);
        (void)gpurdma_alloc(client, 1, KIB, &(void *){0}, &(gpurdma_region *){0}); /* if there is a second */
    }
    for (unsigned from = 0; from < NODES; from++) {
        for (unsigned to = 0; to < NODES; to++) {
            const struct buffer *near = hosts[from];
            gpurdma_region *far = buffer_attach(near->client, gpus[to], READ_WRITE);
            for (int priority = GPURDMA_PRIORITY_BULK; priority <= GPURDMA_PRIORITY_URGENT; priority++)
                must(copy_now(near->client, far, 0, near->region, 0, near->size, OPTS(.priority = priority)));
        }
    }
    cleanup_to(mark);
}

static pid_t agent_of(const struct cluster *cluster, const struct daemon *daemon)
{
    return cluster->board->has_gpu ? (pid_t)daemon_number(daemon, "agent.pid") : 0;
}

static void take_census(const struct cluster *cluster, struct daemon_census *censuses)
{
    use_every_link(cluster);
    for (unsigned i = 0; i < NODES; i++) {
        const struct daemon *daemon = cluster->nodes[i].daemon;
        pid_t agent = agent_of(cluster, daemon);
        censuses[i].daemon = census_of_idle_daemon(daemon);
        if (agent)
            censuses[i].agent = census_take(agent);
    }
}

static void expect_no_leak(const struct cluster *cluster, const struct daemon_census *before)
{
    use_every_link(cluster);
    for (unsigned i = 0; i < NODES; i++) {
        const struct daemon *daemon = cluster->nodes[i].daemon;
        pid_t agent = agent_of(cluster, daemon);
        census_of_idle_daemon(daemon);
        census_await(daemon->pid, &before[i].daemon, MEMORY_KEPT);
        if (agent)
            census_await(agent, &before[i].agent, MEMORY_KEPT);
    }
}

static void fill_seats(struct cluster *cluster)
{
    for (unsigned seat = 0; seat < SEATS; seat++)
        cluster_fill_seat(cluster, seat);
}

static void promises_hold_amid_faults(void)
{
    uint64_t seconds = setting("CHAOS_SECONDS", 60);
    struct cluster *cluster = cluster_start(setting("CHAOS_SEED", 1));
    struct havoc *havoc = havoc_new(cluster);
    struct daemon_census before[NODES];
    failing_cluster = cluster;
    set_failure_handler(on_failure);

    take_census(cluster, before);
    fill_seats(cluster);
    work_calmly(cluster, havoc);
    work_amid_faults(cluster, havoc, seconds);
    work_calmly(cluster, havoc);
    cluster_dismiss(cluster);
    expect_no_leak(cluster, before);
    expect_enough(cluster->board, seconds);
    report_success(cluster, havoc, seconds);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {CASE(promises_hold_amid_faults)};
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
