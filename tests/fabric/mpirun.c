#include "tests/fabric/mpirun.h"

#include <sys/stat.h>

#define JOB_PATIENCE_MS (3 * PATIENCE_MS)

const char *const *provider_environment(const struct daemon *daemon)
{
    return words_join(WORDS(scoped_text("FI_PROVIDER_PATH=%s", beside_program("../lib")),
                            "FI_PROVIDER=gpurdma", scoped_text("GPURDMA_SOCKET=%s", daemon->socket),
                            "OPENBLAS_NUM_THREADS=1"),
                      NULL);
}

void need_program(const char *program)
{
    if (run_program(WORDS("sh", "-c", "command -v \"$0\"", program), NULL).status != 0)
        skip_because(scoped_text("%s is not installed; run scripts/install-deps test", program));
}

unsigned occurrences(const char *text, const char *word)
{
    unsigned count = 0;
    for (; (text = strstr(text, word)); text++)
        count++;
    return count;
}

struct process *mpirun_start(struct daemon *const daemons[2], unsigned each, const char *folder,
                             const char *const *command)
{
    need_program("mpirun.openmpi");
    const char *const *words =
        WORDS("mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--timeout",
              "800", "--mca", "pml", "cm", "--mca", "mtl", "ofi", "--mca", "mtl_ofi_provider_include",
              "gpurdma", "--mca", "btl", "self", "--mca", "osc", "pt2pt", "--mca", "coll",
              "basic,libnbc,self,tuned", "--mca", "plm", "isolated", "--mca", "oob_tcp_if_include", "lo");
    for (size_t i = 0; i < 2; i++) {
        words = words_join(words, i ? WORDS(":") : NULL);
        words = words_join(words, WORDS("-n", scoped_text("%u", each), "--wdir", folder, "env"));
        words = words_join(words_join(words, provider_environment(daemons[i])), command);
    }
    /* Jobs that start together must not race to make one session folder. */
    return process_start(words, WORDS(scoped_text("OMPI_MCA_orte_tmpdir_base=%s", folder)));
}

static size_t log_size(const struct process *job)
{
    struct stat log;
    must_sys(stat(job->log, &log));
    return (size_t)log.st_size;
}

const char *mpirun_finish(struct process *job)
{
    /* A job that still prints is slow, not stuck. */
    for (size_t printed; !process_has_ended(job);) {
        printed = log_size(job);
        wait_within(JOB_PATIENCE_MS, process_has_ended(job) || log_size(job) > printed);
    }
    if (job->status != 0)
        fail_because("mpirun ended with %d", job->status);
    return file_text(job->log);
}

struct process *netpipe_start(struct daemon *const daemons[2], size_t bytes, unsigned repeats)
{
    need_program("NPopenmpi");
    return mpirun_start(
        daemons, 1, scratch_folder("netpipe"),
        WORDS("NPopenmpi", "-i", "-u", scoped_text("%zu", bytes), "-n", scoped_text("%u", repeats)));
}

static void expect_intact(struct process *job, unsigned least_sizes)
{
    const char *printed = mpirun_finish(job);
    unsigned sizes = occurrences(printed, " times --> ");
    if (sizes < least_sizes || occurrences(printed, "Integrity check passed") != sizes ||
        strstr(printed, "failed"))
        fail_because("NetPIPE says:\n%s", printed);
}

void netpipe_finish(struct process *job)
{
    expect_intact(job, 10);
}

void netpipe_run_one_size(struct daemon *const daemons[2], size_t bytes)
{
    const char *size = scoped_text("%zu", bytes);
    expect_intact(mpirun_start(daemons, 1, scratch_folder("netpipe"),
                               WORDS("NPopenmpi", "-i", "-l", size, "-u", size, "-n", "1")),
                  1);
}
