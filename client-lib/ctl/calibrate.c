/* calibrate: sets up regions for each channel, has them probed, and gives the costs to the daemon. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client-lib/ctl/connection.h"
#include "client-lib/ctl/print.h"
#include "client-lib/ctl/probe.h"
#include "client-lib/ctl/verbs.h"

#define DEFAULT_SIZE (32 * MIB)
#define LEAST_SIZE MIB

struct session {
    struct calibration calibration;
    const struct options *options;
    gpurdma_region *remote; /* the token's, or NULL */
    void *heap;
    json_t *skipped; /* why, by channel */
};

static int skip(struct session *session, unsigned channel, const char *why)
{
    json_t *text = json_string(why);
    json_object_set_new(session->skipped, channel_name(channel), text ? text : json_null());
    return 0;
}

static int allocate(struct calibration *calibration, int device, gpurdma_region **region)
{
    void *address;
    return check_call(gpurdma_alloc(calibration->client, device, calibration->size, &address, region),
                      calibration->failure);
}

static int attach_remote(struct session *session)
{
    struct calibration *calibration = &session->calibration;
    struct gpurdma_region_info info = {.size = sizeof(info)};
    int error = gpurdma_attach(calibration->client, session->options->operand, &session->remote);
    if (error || (error = gpurdma_query(session->remote, &info)))
        return check_call(error, calibration->failure);
    if (!info.remote || !(info.ways & GPURDMA_WAY_SHARED) || info.access != (GPURDMA_READ | GPURDMA_WRITE))
        return failure_set(
            calibration->failure, CAUSE_INVALID,
            "calibrate needs a token for shared host memory on another node, to read and write; "
            "run 'gpurdmactl bench --serve' there, without --gpu");
    calibration->size = MIN(calibration->size, info.bytes);
    return 0;
}

static int set_up(struct session *session)
{
    struct calibration *calibration = &session->calibration;
    int error = session->options->operand ? attach_remote(session) : 0;
    if (error)
        return error;
    if (calibration->size < LEAST_SIZE)
        return failure_set(calibration->failure, CAUSE_INVALID,
                           "calibrate needs at least 1 MiB; raise --size, here and for 'bench --serve'");
    calibration->size = 1ULL << (63 - __builtin_clzll(calibration->size));
    error = allocate(calibration, GPURDMA_HOST, &calibration->host);
    return error ? error : allocate(calibration, GPURDMA_HOST, &calibration->other_host);
}

static int measure_memcpy(struct session *session)
{
    return probe_memcpy(&session->calibration);
}

static int measure_staged(struct session *session)
{
    struct calibration *calibration = &session->calibration;
    if (!(session->heap = malloc(calibration->size)))
        return failure_set(calibration->failure, CAUSE_NO_MEMORY,
                           "there is not that much memory; lower --size");
    memset(session->heap, 1, calibration->size);
    gpurdma_region *heap;
    int error = gpurdma_register(calibration->client, session->heap, calibration->size, 0, &heap);
    return error ? check_call(error, calibration->failure) : probe_staged(calibration, heap);
}

/* The file has no name, so nothing is left behind. */
static int open_nameless(const char *folder, struct failure *failure)
{
    char path[PATH_MAX];
    bool fits = (size_t)snprintf(path, sizeof(path), "%s/.gpurdma-calibrate-XXXXXX", folder) < sizeof(path);
    int fd = fits ? mkostemp(path, O_CLOEXEC) : -1;
    if (fd >= 0) {
        unlink(path);
        return fd;
    }
    int error = fits ? errno : ENAMETOOLONG;
    failure_set(failure, CAUSE_INVALID, "cannot make a file in '%.200s': %s; give --folder a writable folder",
                folder, strerror(error));
    return -error;
}

static int measure_file(struct session *session)
{
    struct calibration *calibration = &session->calibration;
    if (!session->options->folder)
        return skip(session, CHANNEL_FILE, "name a folder with --folder");
    int fd = open_nameless(session->options->folder, calibration->failure);
    if (fd < 0)
        return fd;
    gpurdma_region *file;
    gpurdma_request request;
    int error = gpurdma_register_file(calibration->client, fd, 0, calibration->size, &file);
    close(fd);
    if (error || (error = gpurdma_copy(file, 0, calibration->host, 0, calibration->size, NULL, &request)) ||
        (error = gpurdma_wait(calibration->client, request, -1)))
        return check_call(error, calibration->failure);
    return probe_file(calibration, file);
}

static int measure_gpu(struct session *session)
{
    struct calibration *calibration = &session->calibration;
    bool asked = session->options->given & OPTION_GPU;
    int device = asked ? session->options->device : 0;
    gpurdma_region *gpu, *other_gpu;
    int error = allocate(calibration, device, &gpu);
    if (error || (error = allocate(calibration, device, &other_gpu)))
        return asked ? error : skip(session, CHANNEL_GPU, calibration->failure->text);
    error = probe_gpu(calibration, gpu, other_gpu);
    if (error == -EOPNOTSUPP && !asked)
        return skip(session, CHANNEL_GPU, "the daemon cannot open GPU memory; see 'gpurdmactl devices'");
    return error;
}

static int measure_networks(struct session *session)
{
    const char *no_token = "give the token of a 'gpurdmactl bench --serve' on another node";
    if (!session->remote) {
        skip(session, CHANNEL_TCP, no_token);
        return skip(session, CHANNEL_VERBS, no_token);
    }
    int error = probe_tcp(&session->calibration, session->remote);
    if (!error && (error = probe_verbs(&session->calibration, session->remote)) == -EOPNOTSUPP)
        return skip(session, CHANNEL_VERBS, "no RDMA rail is paired with the token's node");
    return error;
}

static int measure_all(struct session *session)
{
    static int (*const stages[])(struct session *) = {set_up,       measure_memcpy, measure_staged,
                                                      measure_file, measure_gpu,    measure_networks};
    struct calibration *calibration = &session->calibration;
    struct gpurdma_open_opts opts = {
        .size = sizeof(opts), .socket = session->options->socket, .job = "gpurdmactl calibrate"};
    int error = check_call(gpurdma_open(&opts, &calibration->client), calibration->failure);
    if (error)
        return error;
    for (size_t i = 0; i < ARRAY_SIZE(stages) && !error; i++)
        error = stages[i](session);
    gpurdma_close(calibration->client);
    free(session->heap);
    return error;
}

static void print_section(json_t *costs, json_t *skipped)
{
    const char *name;
    json_t *value;
    puts("[costs]");
    json_object_foreach (costs, name, value)
        printf("%s = %.2f\n", name, json_number_value(value));
    json_object_foreach (skipped, name, value) {
        char why[CELL_MAX];
        format_field(why, skipped, name);
        printf("# %s was not measured: %s\n", name, why);
    }
}

int verb_calibrate(const struct options *options, struct failure *failure)
{
    struct connection connection;
    int error = connection_open(&connection, options->socket, failure);
    if (error)
        return error;
    json_t *costs = json_object(), *skipped = json_object();
    json_t *report = json_pack("{so so}", "costs", costs, "not_measured", skipped);
    struct session session = {.calibration = {.size = options->size ? options->size : DEFAULT_SIZE,
                                              .costs = costs,
                                              .failure = failure},
                              .options = options,
                              .skipped = skipped};
    /* Setting no costs tells at once whether this user may. */
    if (!(error = connection_set_costs(&connection, costs, failure)) && !(error = measure_all(&session)))
        error = connection_set_costs(&connection, costs, failure);
    connection_close(&connection);
    if (!error && options->json)
        print_json(report);
    else if (!error)
        print_section(costs, skipped);
    json_decref(report);
    return error;
}
