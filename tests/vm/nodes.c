#include "tests/vm/nodes.h"

#include <fcntl.h>
#include <sys/file.h>

#include "client-lib/ctl/connection.h"

struct daemon *node_start(struct daemon_options options)
{
    options.verbs = true;
    options.arguments =
        words_join(WORDS("--peer-timeout", "40000", "--restart-wait", "60000", "--staging-bytes", "16M"),
                   options.arguments);
    return daemon_start(&options);
}

struct nodes nodes_join(struct daemon *near, struct daemon *far)
{
    gpurdma_client *requester = client_open(near), *owner = client_open(far);
    return (struct nodes){near, far, requester, owner, counters_of(near), counters_of(far)};
}

pid_t node_hand_over(struct daemon *daemon)
{
    pid_t old = daemon->pid;
    int lock = must_sys(open(scoped_text("%s.lock", daemon->socket), O_RDONLY | O_CLOEXEC));
    process_signal(daemon->process, SIGTERM);
    wait_until(flock(lock, LOCK_EX | LOCK_NB) == 0);
    close(lock);
    daemon->process->ended = true;
    daemon_start_again(daemon);
    return old;
}

static void free_json(void *json)
{
    json_decref(json);
}

json_t *node_report(const struct daemon *daemon, const char *topic)
{
    struct failure failure;
    json_t *report;
    for (uint64_t began = clock_now(); connection_ask(daemon->socket, topic, &report, &failure);)
        if (failure.cause != CAUSE_DEADLINE || ms_since(began) > PATIENCE_MS)
            fail_because("%s", failure.text);
    return cleanup_add(free_json, report);
}

json_t *counters_of(const struct daemon *daemon)
{
    return json_at(node_report(daemon, "status"), "counters");
}

uint64_t node_counter(const struct daemon *daemon, const char *name)
{
    return json_number_at(counters_of(daemon), name);
}

json_t *counted_since(const struct daemon *daemon, json_t *before)
{
    json_t *counters = counters_of(daemon), *value;
    const char *name;
    json_object_foreach (before, name, value)
        json_integer_set(json_at(counters, name), json_number_at(counters, name) - json_integer_value(value));
    return counters;
}

void expect_count(json_t *counters, const char *name, uint64_t expected)
{
    uint64_t found = json_number_at(counters, name);
    if (found != expected)
        fail_because("%s is %lu, not %lu", name, found, expected);
}

unsigned queue_pairs_of(pid_t pid)
{
    struct output output = run_program(WORDS("rdma", "resource", "show", "qp"), NULL);
    require(output.status == 0);
    const char *mark = scoped_text(" pid %d ", pid);
    unsigned count = 0;
    for (const char *at = output.out; (at = strstr(at, mark)); at++)
        count++;
    return count;
}

uint64_t shim_total(const char *file, const char *name)
{
    uint64_t total = 0;
    char *rest = file_text(file);
    for (const char *line; (line = strsep(&rest, "\n")) && *line;)
        total += json_number_at(json_parse(line), name);
    return total;
}

void skip_without_gpu(void)
{
    if (gpu_problem())
        skip_because(gpu_problem());
}

uint64_t copy_all_ways(const struct nodes *nodes, enum memory near, enum memory far, size_t size,
                       struct matrix matrix)
{
    matrix.near = buffer_new(nodes->requester, near, size, 1);
    matrix.far = buffer_new(nodes->owner, far, size, 2);
    matrix.uses |= GPURDMA_CHANNEL_VERBS;
    matrix.avoids |= GPURDMA_CHANNEL_TCP;
    return check_copies(&matrix);
}

json_t *expect_only_verbs(const struct nodes *nodes, uint64_t bytes)
{
    json_t *counts = counted_since(nodes->near, nodes->near_before);
    expect_count(counts, "verbs_bytes_written", bytes);
    expect_count(counts, "verbs_bytes_read", bytes);
    expect_count(counts, "tcp_bytes_sent", 0);
    expect_count(counts, "tcp_bytes_received", 0);
    return counts;
}

struct flood flood_start(gpurdma_client *client, gpurdma_region *dst, gpurdma_region *src,
                         const struct gpurdma_copy_opts *opts)
{
    struct flood flood = {.client = client};
    must(copy_now(client, dst, 0, src, 0, PAGE, opts));
    for (unsigned i = 0; i < FLOOD; i++)
        flood.requests[i] = copy_start(dst, 0, src, 0, SIZE, opts);
    must(result_of(client, flood.requests[0]));
    return flood;
}

void expect_flood_cut_short(const struct flood *flood, int error)
{
    unsigned stopped = 0;
    for (unsigned i = 1; i < FLOOD; i++) {
        int result = result_of(flood->client, flood->requests[i]);
        if (result)
            must_fail(error, result);
        stopped += result != 0;
    }
    require(stopped > 0);
}

void check_a_closed_lease(const struct nodes *nodes)
{
    struct buffer *source = buffer_new(nodes->requester, MEMORY_SHARED, SIZE, NEAR_SEED);
    struct buffer *target = buffer_new(nodes->owner, MEMORY_SHARED, SIZE, FAR_SEED);
    gpurdma_region *far = buffer_attach(nodes->requester, target, READ_WRITE);
    gpurdma_request closing;
    uint64_t lease;
    must(gpurdma_lease_open(nodes->owner, &lease));
    const struct gpurdma_copy_opts *leased = OPTS(.lease = lease, .require_channels = GPURDMA_CHANNEL_VERBS);
    struct flood flood = flood_start(nodes->requester, far, source->region, leased);

    must(gpurdma_lease_close(nodes->owner, lease, NULL, &closing));
    must(result_of(nodes->owner, closing));
    buffer_fill(target, NEW_SEED);
    expect_flood_cut_short(&flood, ESTALE);
    must_fail(ESTALE, copy_now(nodes->requester, far, 0, source->region, 0, SIZE, leased));
    buffer_expect_all(target, NEW_SEED);

    must(copy_now(nodes->requester, far, 0, source->region, 0, SIZE, BY_VERBS));
    buffer_expect_all(target, NEAR_SEED);
}

/* The frozen daemon's queue pair goes on with what was posted, until the owner fences it. */
static void check_frozen(const struct nodes *nodes, bool reads)
{
    struct buffer *near = buffer_new(nodes->requester, MEMORY_SHARED, SIZE, NEAR_SEED);
    struct buffer *owned = buffer_new(nodes->owner, MEMORY_SHARED, SIZE, FAR_SEED);
    const char *token = share(owned->region, READ_WRITE);
    gpurdma_region *ends[] = {near->region, attach(nodes->requester, token)};
    uint64_t fences = node_counter(nodes->far, "fences");
    struct flood flood = flood_start(nodes->requester, ends[!reads], ends[reads], BY_VERBS);

    freeze(nodes->near->pid);
    int revoked = gpurdma_revoke(owned->region, token);
    buffer_fill(owned, NEW_SEED);
    thaw(nodes->near->pid);
    must(revoked);
    require(node_counter(nodes->far, "fences") > fences);
    expect_flood_cut_short(&flood, EKEYREVOKED);
    buffer_expect_all(owned, NEW_SEED);
    buffer_expect_all(near, reads ? FAR_SEED : NEAR_SEED);

    ends[1] = buffer_attach(nodes->requester, owned, READ_WRITE);
    must(copy_now(nodes->requester, ends[!reads], 0, ends[reads], 0, SIZE, BY_VERBS));
    buffer_expect_all(reads ? near : owned, reads ? NEW_SEED : NEAR_SEED);
}

void check_a_frozen_writer(const struct nodes *nodes)
{
    check_frozen(nodes, false);
}

void check_a_frozen_reader(const struct nodes *nodes)
{
    check_frozen(nodes, true);
}
