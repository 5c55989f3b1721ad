#include "client-lib/groups/environment.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client-lib/error.h"

#define HOST_MAX 256
#define JOB_VARIABLES_MAX 4

struct launcher {
    const char *rank, *size, *local_size;
    const char *job[JOB_VARIABLES_MAX]; /* together, they tell its jobs apart */
};

/* The innermost first: torchrun may run under mpirun, and both under Slurm. */
static const struct launcher launchers[] = {
    {"RANK",
     "WORLD_SIZE",
     "LOCAL_WORLD_SIZE",
     {"MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"}},
    {"OMPI_COMM_WORLD_RANK",
     "OMPI_COMM_WORLD_SIZE",
     "OMPI_COMM_WORLD_LOCAL_SIZE",
     {"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"}},
    {"PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", {"PMI_JOBID", "SLURM_JOB_ID", "SLURM_STEP_ID"}},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", NULL, {"SLURM_JOB_ID", "SLURM_STEP_ID"}},
    {"SLURM_PROCID", "SLURM_NTASKS", NULL, {"SLURM_JOB_ID", "SLURM_STEP_ID"}},
};

static const char *value_of(const char *variable)
{
    const char *value = variable ? getenv(variable) : NULL;
    return value && *value ? value : NULL;
}

static int read_number(const char *variable, int *number)
{
    const char *text = value_of(variable);
    char *end = NULL;
    long value = text ? strtol(text, &end, 10) : -1;
    if (value < 0 || value > INT32_MAX || *end)
        return fail(-EINVAL, "the variable %s does not hold a rank or a size; set it to a whole number",
                    variable);
    *number = (int)value;
    return 0;
}

static uint64_t job_hash(const struct launcher *launcher)
{
    uint64_t hash = 0xcbf29ce484222325U;
    for (size_t i = 0; i < JOB_VARIABLES_MAX; i++) {
        const char *value = value_of(launcher->job[i]) ?: "";
        do
            hash = (hash ^ (uint8_t)*value) * 0x100000001b3U;
        while (*value++);
    }
    return hash;
}

/* The first host of a list such as "gpu[03-07,09]-ib,login1". */
static void first_slurm_host(const char *list, char host[HOST_MAX])
{
    size_t length = 0;
    while (*list && *list != ',' && length + 1 < HOST_MAX) {
        if (*list != '[') {
            host[length++] = *list++;
            continue;
        }
        for (list++; *list >= '0' && *list <= '9' && length + 1 < HOST_MAX; list++)
            host[length++] = *list;
        list += strcspn(list, "]");
        list += *list == ']';
    }
    host[length] = '\0';
}

/* Open MPI names only mpirun's own node, as in "1.0;tcp://10.0.0.1,10.1.0.1:4242". */
static bool find_root_host(char host[HOST_MAX])
{
    const char *master = value_of("MASTER_ADDR"), *mpirun = value_of("OMPI_MCA_orte_hnp_uri");
    const char *slurm = value_of("SLURM_STEP_NODELIST") ?: value_of("SLURM_JOB_NODELIST");
    const char *scheme = mpirun ? strstr(mpirun, "tcp://") : NULL;
    host[0] = '\0';
    if (master)
        snprintf(host, HOST_MAX, strchr(master, ':') && master[0] != '[' ? "[%s]" : "%s", master);
    else if (slurm)
        first_slurm_host(slurm, host);
    else if (scheme)
        snprintf(host, HOST_MAX, "%.*s", (int)strcspn(scheme + strlen("tcp://"), ",:"),
                 scheme + strlen("tcp://"));
    return host[0];
}

static bool is_on_one_node(const struct launcher *launcher, int size)
{
    const char *nodes = launcher->local_size ? NULL : value_of("SLURM_STEP_NUM_NODES");
    const char *local = value_of(launcher->local_size);
    return size == 1 || (local && strtol(local, NULL, 10) == size) || (nodes && strcmp(nodes, "1") == 0);
}

/* "HOST:PORT/", or "" for this node. */
static int find_root(const struct launcher *launcher, int size, unsigned port, char *root, size_t room)
{
    char host[HOST_MAX];
    const char *given = value_of("GPURDMA_ROOT");
    root[0] = '\0';
    if (given && (!strchr(given, ':') || strchr(given, '/') || strlen(given) + 2 > room))
        return fail(-EINVAL, "GPURDMA_ROOT is not an address; set it to the HOST:PORT of rank 0's daemon");
    if (given)
        snprintf(root, room, "%s/", given);
    else if (port == 0 || is_on_one_node(launcher, size))
        return 0;
    else if (find_root_host(host))
        snprintf(root, room, "%s:%u/", host, (uint16_t)port);
    else
        return fail(-EINVAL,
                    "the environment does not tell where rank 0 runs; set MASTER_ADDR to its host, or "
                    "GPURDMA_ROOT to the HOST:PORT of its daemon");
    return 0;
}

static int read_launch(const struct launcher *launcher, const char *name, unsigned port,
                       struct launch *launch)
{
    char root[ADDRESS_MAX + 1];
    int status = read_number(launcher->rank, &launch->rank);
    if (status == 0)
        status = read_number(launcher->size, &launch->size);
    if (status == 0)
        status = find_root(launcher, launch->size, port, root, sizeof(root));
    if (status == 0 && snprintf(launch->name, sizeof(launch->name), "%sjob-%016" PRIx64 "/%s", root,
                                job_hash(launcher), name) >= (int)sizeof(launch->name))
        return fail(-EINVAL, "the group's name is too long; choose a shorter one");
    return status;
}

int launch_from_environment(const char *name, unsigned port, struct launch *launch)
{
    for (size_t i = 0; i < ARRAY_SIZE(launchers); i++)
        if (value_of(launchers[i].rank) && value_of(launchers[i].size))
            return read_launch(&launchers[i], name, port, launch);
    return fail(-EINVAL,
                "the environment has no rank and size; start the program with torchrun, mpirun or srun, "
                "or set RANK, WORLD_SIZE and MASTER_ADDR");
}
