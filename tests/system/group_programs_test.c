/* Whole programs, which join their group from a launcher's environment. */
#include <math.h>

#include "tests/support/support.h"

#define RANKS 3
#define TRAINED_VALUES (2 + 16 * 4)

static struct daemon *daemons[2];

static void read_training(const char *text, double values[TRAINED_VALUES])
{
    for (size_t i = 0; i < TRAINED_VALUES; i++) {
        char *end;
        text += strcspn(text, "-0123456789");
        values[i] = strtod(text, &end);
        require(end != text);
        text = end;
    }
}

static const char *trainer(void)
{
    return beside_program("../examples/train");
}

struct launcher {
    const char *rank_variable;
    const char *const *others;
    bool names_root; /* and so can span two daemons here, which have different ports */
};

static void training_matches_one_process(const void *argument)
{
    const struct launcher *launcher = argument;
    double alone[TRAINED_VALUES], together[TRAINED_VALUES];
    read_training(run_program(WORDS(trainer(), "--alone"), NULL).out, alone);
    require(alone[1] < alone[0] / 20);
    struct process *ranks[RANKS];
    for (int rank = RANKS - 1; rank >= 0; rank--) {
        const char *const *own =
            WORDS(scoped_text("%s=%d", launcher->rank_variable, rank),
                  scoped_text("GPURDMA_SOCKET=%s", daemons[launcher->names_root ? rank % 2 : 0]->socket),
                  scoped_text("GPURDMA_ROOT=%s", launcher->names_root ? daemons[0]->address : ""));
        ranks[rank] = process_start(WORDS(trainer()), words_join(launcher->others, own));
    }
    for (int rank = 0; rank < RANKS; rank++)
        assert_int_equal(process_wait(ranks[rank]), 0);
    read_training(file_text(ranks[0]->log), together);
    for (size_t i = 0; i < TRAINED_VALUES; i++)
        require(fabs(together[i] - alone[i]) < 1e-9);
}

static void expect_refusal(const char *const *environment, const char *text)
{
    const char *socket = scoped_text("GPURDMA_SOCKET=%s", daemons[0]->socket);
    struct output output = run_program(WORDS(trainer()), words_join(environment, WORDS(socket)));
    if (output.status != 1 || !strstr(output.err, text))
        fail_because("status %d, and no '%s' in: %s", output.status, text, output.err);
}

static void a_bad_environment_is_named(void)
{
    expect_refusal(NULL, "torchrun, mpirun or srun");
    expect_refusal(WORDS("RANK=one", "WORLD_SIZE=2"), "RANK");
    expect_refusal(WORDS("RANK=2", "WORLD_SIZE=2", "LOCAL_WORLD_SIZE=2"), "no rank 2");
    expect_refusal(WORDS("RANK=1", "WORLD_SIZE=2"), "MASTER_ADDR");
    expect_refusal(WORDS("RANK=1", "WORLD_SIZE=2", "GPURDMA_ROOT=nowhere"), "GPURDMA_ROOT");
}

#ifndef __SANITIZE_ADDRESS__
/* Open MPI's AVX sums saturate on 8 bits, where its plain ones wrap. */
static void integers_equal_open_mpis(void)
{
    const char *program = beside_program("mpi_comparer");
    if (access(program, X_OK) != 0)
        skip_because("Open MPI is not installed; run scripts/install-deps test");
    struct output output =
        run_program(WORDS("mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none",
                          "--mca", "plm", "isolated", "--mca", "oob_tcp_if_include", "lo", "--mca", "pml",
                          "ob1", "--mca", "btl", "self,vader", "--mca", "op", "^avx", "-n", "3", program),
                    WORDS(scoped_text("GPURDMA_SOCKET=%s", daemons[0]->socket),
                          scoped_text("OMPI_MCA_orte_tmpdir_base=%s", scratch_folder("mpi"))));
    if (output.status != 0 || !strstr(output.out, "102 results are equal"))
        fail_because("mpirun ended with %d: %s%s", output.status, output.out, output.err);
}
#endif

int main(int argc, char **argv)
{
    for (size_t i = 0; i < ARRAY_SIZE(daemons); i++)
        daemons[i] = daemon_start(NULL);
    const struct launcher torchrun = {
        "RANK", WORDS("WORLD_SIZE=3", "MASTER_ADDR=127.0.0.1", "SLURM_PROCID=0", "SLURM_NTASKS=1"), false};
    const struct launcher slurm = {
        "SLURM_PROCID",
        WORDS("SLURM_NTASKS=3", "SLURM_JOB_ID=7", "SLURM_STEP_NODELIST=127.0.0.[1-3,7],127.0.0.9"), false};
    const struct launcher mpirun = {"OMPI_COMM_WORLD_RANK", WORDS("OMPI_COMM_WORLD_SIZE=3"), true};
    const struct test_case cases[] = {
        CASE_IN(training_matches_one_process, torchrun),
        CASE_IN(training_matches_one_process, slurm),
        CASE_IN(training_matches_one_process, mpirun),
        CASE(a_bad_environment_is_named),
#ifndef __SANITIZE_ADDRESS__
        CASE(integers_equal_open_mpis),
#endif
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
