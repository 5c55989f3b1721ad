/* Allreduce of fp32 sums. Each rank is a process, which does what this one orders. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/bench/addends.h"
#include "tests/bench/nodes.h"
#include "tests/support/check.h"
#include "tests/support/child.h"
#include "tests/support/cleanup.h"
#include "tests/support/gpu_memory.h"
#include "tests/support/scratch.h"

#ifdef HAVE_CUDA
#include "gpu-agent/driver.h"
#endif

#define RANKS_MAX 4

struct work {
    uint64_t bytes;
    enum memory memory;
    int ranks;
    bool two_daemons;
    long rounds, peer_rounds;
};

struct role {
    struct work work;
    int rank;
    char socket[256], name[320];
};

struct order {
    long rounds; /* 0 ends the rank */
    unsigned within;
    bool by_host; /* GPU buffers are copied to pinned host memory, and reduced there */
};

struct rank {
    const struct role *role;
    gpurdma_client *client;
    gpurdma_group *group;
    struct buffer *input, *output, *pinned;
    size_t count;
    unsigned version;
};

static void allreduce(const struct rank *rank, const struct buffer *output, const struct buffer *input)
{
    gpurdma_request request;
    if (gpurdma_allreduce(rank->group, output->address, input->address, rank->count, GPURDMA_FP32,
                          GPURDMA_SUM, NULL, &request) < 0 ||
        gpurdma_wait(rank->client, request, -1) < 0)
        fail_because("%s", gpurdma_last_error());
}

static void barrier(const struct rank *rank)
{
    gpurdma_request request;
    must(gpurdma_barrier(rank->group, NULL, &request));
    must(gpurdma_wait(rank->client, request, -1));
}

static void pin(const struct buffer *buffer, bool pinned)
{
#ifdef HAVE_CUDA
    gpu_enter();
    must_cuda(pinned ? cuda_driver()->cuMemHostRegister(buffer->address, buffer->size, 0)
                     : cuda_driver()->cuMemHostUnregister(buffer->address));
    gpu_leave();
#else
    (void)buffer, (void)pinned;
#endif
}

static void sum(const struct rank *rank, bool by_host, long rounds)
{
    require(!by_host || rank->pinned);
    for (long round = 0; round < rounds && !by_host; round++)
        allreduce(rank, rank->output, rank->input);
    for (long round = 0; round < rounds && by_host; round++) {
        gpu_memory_copy(rank->pinned->address, rank->input->address, rank->input->size);
        allreduce(rank, rank->pinned, rank->pinned);
        gpu_memory_copy(rank->output->address, rank->pinned->address, rank->input->size);
    }
}

static uint64_t carry_out(struct rank *rank, struct order order)
{
    bool on_gpu = rank->pinned;
    float *input = (float *)(on_gpu ? rank->pinned : rank->input)->address;
    float *output = (float *)(on_gpu ? rank->pinned : rank->output)->address;
    struct gpurdma_algorithm algorithm = {.size = sizeof(algorithm), .within = order.within};
    must(gpurdma_group_force(rank->group, &algorithm));
    sum(rank, order.by_host, warm_up_rounds(order.rounds));
    addends_fill(input, rank->count, rank->role->rank, ++rank->version);
    if (on_gpu)
        buffer_write(rank->input, 0, input, rank->input->size);
    barrier(rank);
    uint64_t began = clock_now();
    sum(rank, order.by_host, order.rounds);
    barrier(rank);
    uint64_t took = clock_now() - began;
    if (on_gpu)
        buffer_read(rank->output, 0, output, rank->output->size);
    require(addends_are_summed(output, rank->count, rank->role->work.ranks, rank->version));
    return took;
}

static void serve_orders(struct child *parent, const void *argument)
{
    const struct role *role = argument;
    const struct work *work = &role->work;
    struct rank rank = {
        .role = role, .client = client_open_socket(role->socket), .count = work->bytes / sizeof(float)};
    rank.input = buffer_new(rank.client, work->memory, work->bytes, 0);
    rank.output = buffer_new(rank.client, work->memory, work->bytes, 0);
    if (work->memory == MEMORY_MALLOC) {
        buffer_release(rank.input);
        buffer_release(rank.output);
    } else if (work->memory == MEMORY_GPU) {
        rank.pinned = buffer_new(rank.client, MEMORY_SHARED, work->bytes, 0);
        pin(rank.pinned, true);
    }
    must(gpurdma_group_join(rank.client, role->name, role->rank, work->ranks, NULL, &rank.group));
    for (struct order order; child_receive(parent, &order, sizeof(order)), order.rounds > 0;)
        child_tell(parent, carry_out(&rank, order));
    gpurdma_group_close(rank.group);
    if (rank.pinned)
        pin(rank.pinned, false);
}

struct team {
    struct work work;
    struct child *ranks[RANKS_MAX];
};

static void dismiss(void *object)
{
    struct team *team = object;
    for (int rank = 0; rank < team->work.ranks; rank++)
        child_send(team->ranks[rank], &(struct order){0}, sizeof(struct order));
    for (int rank = 0; rank < team->work.ranks; rank++)
        child_finish(team->ranks[rank]);
    free(team);
}

static void *prepare(const struct series *series)
{
    struct role role = {.work = *(const struct work *)series->work};
    if (series->rehearsal)
        role.work.bytes = MIN(role.work.bytes, 2 * MIB);
    /* Four processes need more than two nodes' cores. */
    struct series placing = {.pinned = series->pinned && role.work.ranks == 2};
    struct team *team = must_alloc(sizeof(*team));
    team->work = role.work;
    for (struct daemon *daemon = NULL; role.rank < role.work.ranks; role.rank++) {
        move_to_node(&placing, (unsigned)role.rank % 2);
        if (!daemon || role.work.two_daemons)
            daemon = daemon_start(NULL);
        if (role.rank == 0)
            snprintf(role.name, sizeof(role.name), "%s/bench", daemon->address);
        snprintf(role.socket, sizeof(role.socket), "%s", daemon->socket);
        team->ranks[role.rank] = child_start(serve_orders, &role, sizeof(role), NULL);
    }
    move_to_node(series, 0);
    return cleanup_add(dismiss, team);
}

static double figure(const struct team *team, double nanoseconds_each)
{
    return team->work.bytes < KIB ? nanoseconds_each
                                  : mib_per_second(team->work.bytes, (uint64_t)nanoseconds_each);
}

static double give_order(const struct series *series, struct order order)
{
    struct team *team = series->rig;
    order.rounds = series->rehearsal ? 1 : order.rounds;
    uint64_t longest = 0;
    for (int rank = 0; rank < team->work.ranks; rank++)
        child_send(team->ranks[rank], &order, sizeof(order));
    for (int rank = 0; rank < team->work.ranks; rank++) {
        uint64_t took = child_hear(team->ranks[rank]);
        longest = MAX(longest, took);
    }
    return figure(team, (double)longest / (double)order.rounds);
}

static double measure(const struct series *series)
{
    return give_order(series, (struct order){.rounds = ((const struct work *)series->work)->rounds});
}

static double measure_each_algorithm(const struct series *series)
{
    double figures[GPURDMA_WITHIN_SLICES + 1];
    for (unsigned within = GPURDMA_WITHIN_SHARED_BUFFER; within <= GPURDMA_WITHIN_SLICES && !*series->note;
         within++)
        figures[within] = give_order(series, (struct order){.rounds = 5, .within = within});
    if (!*series->note && !series->rehearsal)
        snprintf(series->note, NOTE_MAX, "forced: shared buffer %.0f, binomial %.0f, slices %.0f MiB/s",
                 figures[GPURDMA_WITHIN_SHARED_BUFFER], figures[GPURDMA_WITHIN_BINOMIAL],
                 figures[GPURDMA_WITHIN_SLICES]);
    return measure(series);
}

static double measure_by_host(const struct series *series, unsigned setting)
{
    (void)setting;
    return give_order(
        series, (struct order){.rounds = ((const struct work *)series->work)->peer_rounds, .by_host = true});
}

static const char *mpi_problem(void)
{
    bool present = find_in_path("mpirun.openmpi") && access(beside_program("mpi_timer"), X_OK) == 0;
    return present ? NULL : "no Open MPI; install openmpi-bin and libopenmpi-dev";
}

/* Its default for large counts allocates a whole buffer in each call, and its segmented ring does not. */
static const char *const *mpi_tuning(unsigned setting)
{
    static const char *const ring[] = {"OMPI_MCA_coll_tuned_use_dynamic_rules=1",
                                       "OMPI_MCA_coll_tuned_allreduce_algorithm=segmented_ring",
                                       "OMPI_MCA_coll_tuned_allreduce_algorithm_segmentsize=1048576", NULL};
    return setting ? ring : NULL;
}

static double measure_mpi(const struct series *series, unsigned setting)
{
    const struct team *team = series->rig;
    move_to_node(&(struct series){.pinned = false}, 0);
    struct output output = run_program(
        WORDS("mpirun.openmpi", "--allow-run-as-root", "-n", "2", "--host", "localhost:2", "--bind-to",
              series->pinned ? "hwthread" : "none", "--map-by", "core:OVERSUBSCRIBE", "--mca",
              "mpi_yield_when_idle", "0", "--mca", "plm", "isolated", "--mca", "oob_tcp_if_include", "lo",
              "--mca", "pml", "ob1", "--mca", "btl", team->work.two_daemons ? "self,tcp" : "self,vader",
              "--mca", "btl_tcp_if_include", "lo", beside_program("mpi_timer"),
              scoped_text("%lu", team->work.bytes / sizeof(float)),
              scoped_text("%ld", series->rehearsal ? 1 : team->work.peer_rounds)),
        mpi_tuning(setting));
    move_to_node(series, 0);
    double nanoseconds = strtod(output.out, NULL);
    if (output.status != 0 || nanoseconds <= 0)
        fail_because("mpirun ended with status %d: %s%s", output.status, output.out, output.err);
    return figure(team, nanoseconds);
}

static const struct peer open_mpi = {
    .name = "Open MPI", .settings = 2, .problem = mpi_problem, .measure = measure_mpi};
static const struct peer by_host = {.name = "by the host", .measure = measure_by_host};

#define WORK(bytes, memory, two_daemons, rounds, peer_rounds)                                                \
    (&(const struct work){bytes, memory, 2, two_daemons, rounds, peer_rounds}), prepare, measure

static const struct work on_gpu = {64 * MIB, MEMORY_GPU, 4, false, 50, 10};

static const struct row rows[] = {
    {"allreduce 4 MiB, shared", MIB_PER_SECOND, ON_HOST, 3, &open_mpi,
     WORK(4 * MIB, MEMORY_SHARED, false, 500, 100)},
    {"allreduce 64 MiB, shared", MIB_PER_SECOND, ON_HOST, 6, &open_mpi,
     WORK(64 * MIB, MEMORY_SHARED, false, 20, 4)},
    {"allreduce 4 MiB, malloc", MIB_PER_SECOND, ON_HOST, 1.8, &open_mpi,
     WORK(4 * MIB, MEMORY_MALLOC, false, 250, 100)},
    {"allreduce 64 MiB, malloc", MIB_PER_SECOND, ON_HOST, 4, &open_mpi,
     WORK(64 * MIB, MEMORY_MALLOC, false, 12, 4)},
    {"allreduce 8 bytes", NANOSECONDS, ON_HOST, 1.5, &open_mpi,
     WORK(8, MEMORY_MALLOC, false, 300000, 300000)},
    {"allreduce 64 MiB, two daemons, shared", MIB_PER_SECOND, ON_HOST, 2, &open_mpi,
     WORK(64 * MIB, MEMORY_SHARED, true, 8, 4)},
    {"allreduce 64 MiB, two daemons, malloc", MIB_PER_SECOND, ON_HOST, 2, &open_mpi,
     WORK(64 * MIB, MEMORY_MALLOC, true, 8, 4)},
    {"allreduce 64 MiB, 4 processes on one GPU", MIB_PER_SECOND, ON_GPU, 10, &by_host, &on_gpu, prepare,
     measure_each_algorithm},
};

const struct rows collective_rows = {rows, ARRAY_SIZE(rows)};
