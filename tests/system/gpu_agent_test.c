/* The agent's life, and what happens when it, a client or the daemon is killed, frozen or restarted. */
#include "tests/system/gpu_cases.h"

#ifdef HAVE_CUDA

#define BYTES (4 * MIB)

/* Host memory with pattern 1, and a GPU region of each kind of import. */
struct rig {
    struct daemon *daemon;
    gpurdma_client *client;
    struct buffer *host, *vmm, *legacy;
};

static struct rig rig_join(struct daemon *daemon)
{
    struct rig rig = {.daemon = daemon};
    rig.client = client_open(rig.daemon);
    rig.host = buffer_new(rig.client, MEMORY_SHARED, BYTES, 1);
    rig.vmm = buffer_new(rig.client, MEMORY_GPU_VMM, BYTES, 2);
    rig.legacy = buffer_new(rig.client, MEMORY_GPU_INTERIOR, BYTES, 3);
    return rig;
}

static struct rig rig_start(const char *const *environment)
{
    return rig_join(local_daemon(environment));
}

static pid_t agent_of(const struct daemon *daemon)
{
    return (pid_t)daemon_number(daemon, "agent.pid");
}

static const char *agent_state(const struct daemon *daemon)
{
    return json_text_at(daemon_report(daemon, "status"), "agent.state");
}

static uint64_t requests_taken(const struct daemon *daemon)
{
    json_t *status = daemon_report(daemon, "status");
    return json_number_at(status, "counters.requests") + json_number_at(status, "requests_in_flight");
}

static gpurdma_request upload(const struct rig *rig, size_t offset, size_t size)
{
    return copy_start(rig->vmm->region, offset, rig->host->region, offset, size, NULL);
}

/* Uses all three regions. */
static void expect_working(const struct rig *rig, uint64_t seed)
{
    buffer_fill(rig->host, seed);
    must(result_of(rig->client, upload(rig, 0, BYTES)));
    must(copy_now(rig->client, rig->legacy->region, 0, rig->vmm->region, 0, BYTES, NULL));
    buffer_expect_all(rig->legacy, seed);
}

static bool maps_libcuda(pid_t pid)
{
    return strstr(file_text(scoped_text("/proc/%d/maps", pid)), "libcuda");
}

static void only_the_agent_loads_cuda_and_only_on_need(void)
{
    struct daemon *daemon = local_daemon(NULL);
    gpurdma_client *client = client_open(daemon);
    struct buffer *host = buffer_new(client, MEMORY_SHARED, BYTES, 1);
    assert_string_equal(agent_state(daemon), "stopped");
    require(json_is_null(json_at(daemon_report(daemon, "status"), "agent.pid")));

    struct buffer *gpu = buffer_new(client, MEMORY_GPU, BYTES, 2);
    must(copy_now(client, gpu->region, 0, host->region, 0, BYTES, NULL));
    assert_string_equal(agent_state(daemon), "running");
    require(maps_libcuda(agent_of(daemon)));
    require(!maps_libcuda(daemon->pid));
}

static struct daemon *daemon_with(const char *const *arguments)
{
    return daemon_start(&(struct daemon_options){.local = true, .arguments = arguments});
}

static void agent_starts_early_and_leaves_when_idle(void)
{
    struct daemon *daemon = daemon_with(WORDS("--agent", "early"));
    wait_until(!strcmp(agent_state(daemon), "running"));

    daemon = daemon_with(WORDS("--agent-idle", "20ms"));
    for (uint64_t round = 0; round < 2; round++) {
        struct rig rig = rig_join(daemon);
        expect_working(&rig, 4);
        sleep_ms(60);
        assert_string_equal(agent_state(daemon), "running");
        assert_int_equal(region_info(rig.legacy->region).ways, GPURDMA_WAY_IPC);
        buffer_free(rig.vmm);
        buffer_free(rig.legacy);
        wait_until(!strcmp(agent_state(daemon), "stopped"));
    }
}

static void without_an_agent_gpu_memory_is_staged(void)
{
    struct rig rig = rig_join(daemon_with(WORDS("--agent", "off")));
    struct gpurdma_region_info info = region_info(rig.vmm->region);
    assert_int_equal(info.ways, GPURDMA_WAY_STAGED);
    expect_text(info.why, "agent = off");
    expect_working(&rig, 4);
    assert_string_equal(agent_state(rig.daemon), "off");
}

static void devices_lists_the_gpus(void)
{
    int count;
    json_t *devices = daemon_report(local_daemon(NULL), "devices");
    must_cuda(cuda_driver()->cuDeviceGetCount(&count));
    assert_int_equal(json_array_size(json_at(devices, "gpus")), count);
    assert_int_equal(strlen(json_text_at(devices, "gpus.0.uuid")), strlen("GPU-") + 36);
    expect_text(json_text_at(devices, "gpus.0.pci"), ":");
    require(json_is_null(json_at(devices, "gpu_note")));
}

struct obstacle {
    const char *setting, *reason;
    bool of_the_double;
};

static void staged_with_a_reason(const void *argument)
{
    const struct obstacle *obstacle = argument;
    if (obstacle->of_the_double)
        need_double();
    struct rig rig = rig_start(WORDS(obstacle->setting));
    struct gpurdma_region_info info = region_info(rig.legacy->region);
    assert_int_equal(info.ways, GPURDMA_WAY_STAGED);
    expect_text(info.why, obstacle->reason);
    expect_working(&rig, 4);

    gpurdma_region *strict;
    must_fail(EOPNOTSUPP,
              gpurdma_register(rig.client, rig.legacy->address, 1, GPURDMA_REGISTER_NO_STAGED, &strict));
    expect_text(gpurdma_last_error(), obstacle->reason);
}

static void daemon_without_a_gpu_says_so(void)
{
    json_t *devices = daemon_report(local_daemon(WORDS("CUDA_VISIBLE_DEVICES=")), "devices");
    assert_int_equal(json_array_size(json_at(devices, "gpus")), 0);
    expect_text(json_text_at(devices, "gpu_note"), "CUDA_VISIBLE_DEVICES");
}

static void copies_are_right_with(const void *setting)
{
    need_double();
    struct rig rig = rig_start(WORDS(setting));
    check_copies(&(struct matrix){rig.host, rig.vmm, .size_cap = MIB + 1, .put_path = "gpu",
                                  .get_path = "gpu",
                                  .opts = OPTS(.avoid_channels = GPURDMA_CHANNEL_MEMCPY,
                                               .flags = GPURDMA_NO_PACK_SRC | GPURDMA_NO_PACK_DST)});
    assert_int_equal(strstr(daemon_log(rig.daemon), "cannot pin") != NULL,
                     strstr(setting, "HostRegister") != NULL);
}

static void killed_agent_fails_no_copy(void)
{
    enum { COPIES = 32, EACH = BYTES / COPIES };
    struct rig rig = rig_start(WORDS("CUDA_DOUBLE_COPY_DELAY_US=20000"));
    gpurdma_request requests[COPIES];
    pid_t agent = agent_of(rig.daemon);
    for (size_t i = 0; i < COPIES - 1; i++)
        requests[i] = upload(&rig, i * EACH, EACH);
    must(result_of(rig.client, requests[0]));
    freeze(agent); /* so that one copy is sure to be caught */
    requests[COPIES - 1] = upload(&rig, (COPIES - 1) * EACH, EACH);
    wait_until(requests_taken(rig.daemon) == COPIES);
    must_sys(kill(agent, SIGKILL));

    for (size_t i = 1; i < COPIES; i++)
        must(result_of(rig.client, requests[i]));
    buffer_expect_all(rig.vmm, 1);
    require(daemon_counter(rig.daemon, "agent_retries") > 0);
    expect_working(&rig, 4);
    assert_int_equal(daemon_number(rig.daemon, "agent.restarts"), 1);
    assert_int_not_equal(agent_of(rig.daemon), agent);
}

static void sticky_error_replaces_the_agent(void)
{
    need_double();
    const char *trigger = scratch_path("fault");
    struct rig rig = rig_start(WORDS(scoped_text("CUDA_DOUBLE_FAULT_FILE=%s", trigger)));
    for (uint64_t round = 1; round <= 3; round++) {
        must_sys(rename(scratch_file("fault", ""), trigger));
        expect_working(&rig, 4 + round);
        assert_int_equal(daemon_number(rig.daemon, "agent.restarts"), round);
    }
    expect_text(daemon_log(rig.daemon), "CUDA_ERROR_ILLEGAL_ADDRESS");
}

/* The first copy of the second agent faults, and it is the first client's, whose work was posted first. */
static void only_the_client_that_faults_again_fails(void)
{
    need_double();
    const char *trigger = scratch_path("fault");
    struct rig guilty = rig_start(WORDS(scoped_text("CUDA_DOUBLE_FAULT_FILE=%s", trigger)));
    struct rig innocent = rig_join(guilty.daemon);
    expect_working(&guilty, 4);
    expect_working(&innocent, 5);
    buffer_fill(innocent.host, 6);
    pid_t agent = agent_of(guilty.daemon);
    uint64_t before = requests_taken(guilty.daemon);
    freeze(agent);
    gpurdma_request faulting = upload(&guilty, 0, 64 * KIB);
    wait_until(requests_taken(guilty.daemon) == before + 1);
    gpurdma_request caught = upload(&innocent, 0, BYTES);
    wait_until(requests_taken(guilty.daemon) == before + 2);
    must_sys(rename(scratch_file("fault", ""), trigger));
    must_sys(kill(agent, SIGKILL));

    must_fail(EIO, result_of(guilty.client, faulting));
    must(result_of(innocent.client, caught));
    buffer_expect_all(innocent.vmm, 6);
    expect_working(&guilty, 7);
    assert_int_equal(daemon_number(guilty.daemon, "agent.restarts"), 2);
}

static void refused_copy_fails_alone(void)
{
    need_double();
    struct rig rig = rig_start(WORDS("CUDA_DOUBLE_FAIL=cuMemcpyAsync=1@1"));
    must_fail(EIO, result_of(rig.client, upload(&rig, 0, BYTES)));
    expect_working(&rig, 4);
    assert_int_equal(daemon_number(rig.daemon, "agent.restarts"), 0);
}

static void frozen_agent_holds_up_only_gpu_copies(void)
{
    struct rig rig = rig_start(NULL);
    struct buffer *other = buffer_new(rig.client, MEMORY_SHARED, BYTES, 7);
    expect_working(&rig, 4);
    buffer_fill(rig.host, 5);
    pid_t agent = agent_of(rig.daemon);
    freeze(agent);
    gpurdma_request request = upload(&rig, 0, BYTES);
    must(copy_now(rig.client, other->region, 0, rig.host->region, 0, BYTES, NULL));
    buffer_expect_all(other, 5);
    buffer_free(buffer_new(client_open(rig.daemon), MEMORY_SHARED, MIB, 8));
    must_fail(EINPROGRESS, gpurdma_wait(rig.client, request, 300));
    thaw(agent);
    must(result_of(rig.client, request));
    buffer_expect_all(rig.vmm, 5);
}

static void agent_ignores_the_terminal_and_dies_with_the_daemon(void)
{
    struct rig rig = rig_start(NULL);
    pid_t agent = agent_of(rig.daemon);
    must_sys(kill(agent, SIGINT));
    must_sys(kill(agent, SIGTERM));
    expect_working(&rig, 4);
    assert_int_equal(agent_of(rig.daemon), agent);

    freeze(agent); /* it cannot notice the socket's end */
    daemon_kill(rig.daemon);
    wait_until(!pid_is_alive(agent));
    daemon_start_again(rig.daemon);
    wait_until(copy_now(rig.client, rig.vmm->region, 0, rig.host->region, 0, 1, NULL) == 0);
    expect_working(&rig, 5);
}

/* The copy is longer than what the engine starts at once, and the frozen agent keeps it from ending early. */
static void clean_restart_in_mid_copy(void)
{
    enum { LONG = 160 * MIB };
    struct daemon *daemon = local_daemon(NULL);
    gpurdma_client *client = client_open(daemon);
    struct buffer *src = buffer_new(client, MEMORY_GPU_INTERIOR, LONG, 1);
    struct buffer *dst = buffer_new(client, MEMORY_GPU, LONG, 2);
    pid_t agent = agent_of(daemon);
    freeze(agent);
    gpurdma_request request = copy_start(dst->region, 0, src->region, 0, LONG, NULL);
    wait_until(requests_taken(daemon) == 1);
    process_signal(daemon->process, SIGTERM);
    must_fail(EINPROGRESS, gpurdma_wait(client, request, 200));
    thaw(agent);
    assert_int_equal(process_wait(daemon->process), 0);
    require(!pid_is_alive(agent));

    daemon_start_again(daemon);
    must(result_of(client, request));
    buffer_expect_all(dst, 1);
    require(daemon_counter(daemon, "gpu_bytes") > 0);
}

/* As when it is still making a context, which takes seconds. */
static void clean_restart_needs_no_answer_from_the_agent(void)
{
    struct rig rig = rig_start(NULL);
    freeze(agent_of(rig.daemon));
    gpurdma_request request = upload(&rig, 0, BYTES);
    wait_until(requests_taken(rig.daemon) == 1);
    daemon_restart(rig.daemon);
    must(result_of(rig.client, request));
    buffer_expect_all(rig.vmm, 1);
}

static void clean_restart_of_the_peer_in_mid_copy(void)
{
    enum { LONG = 48 * MIB };
    need_gpu();
    struct relay *relay = relay_start();
    struct daemon *peer = daemon_start_behind(relay, NULL);
    gpurdma_client *client = client_open(daemon_start(NULL));
    struct buffer *src = buffer_new(client, MEMORY_GPU_VMM, LONG, 1);
    struct buffer *dst = buffer_new(client_open(peer), MEMORY_GPU, LONG, 2);
    gpurdma_region *attached = buffer_attach(client, dst, READ_WRITE);
    relay_stall_after(relay, LONG / 4);
    gpurdma_request request = copy_start(attached, 0, src->region, 0, LONG, NULL);
    wait_until(relay_state(relay).stalled);
    process_signal(peer->process, SIGTERM);
    relay_stall(relay, false);
    assert_int_equal(process_wait(peer->process), 0);

    daemon_start_again(peer);
    must(result_of(client, request));
    buffer_expect_all(dst, 1);
}

/* The double's trace has a line when each copy begins and ends. */
static void directions_overlap(void)
{
    need_double();
    const char *trace = scratch_path("trace");
    struct rig rig =
        rig_start(WORDS(scoped_text("CUDA_DOUBLE_TRACE=%s", trace), "CUDA_DOUBLE_COPY_DELAY_US=500000"));
    gpurdma_region *host = rig.host->region, *vmm = rig.vmm->region, *legacy = rig.legacy->region;
    gpurdma_request requests[] = {
        copy_start(vmm, 0, host, 0, KIB, NULL), copy_start(host, MIB, vmm, MIB, KIB, NULL),
        copy_start(legacy, 0, vmm, MIB, KIB, NULL),
        copy_start(vmm, 2 * MIB, host, 0, KIB, OPTS(.priority = GPURDMA_PRIORITY_URGENT))};
    for (size_t i = 0; i < ARRAY_SIZE(requests); i++)
        must(result_of(rig.client, requests[i]));
    char *text = file_text(trace), *first_end = strstr(text, " end ");
    require(first_end);
    *first_end = '\0';
    assert_int_equal(count_in_file(scratch_file("begun", text), " begin "), ARRAY_SIZE(requests));
}

int main(int argc, char **argv)
{
    static const struct obstacle no_gpu = {"CUDA_VISIBLE_DEVICES=", "the daemon has no GPU", false},
                                 no_ipc = {"CUDA_DOUBLE_IPC=0", "namespaces", true},
                                 no_context = {"CUDA_DOUBLE_FAIL=cuDevicePrimaryCtxRetain=46", "compute mode",
                                               true};
    const struct test_case cases[] = {
        CASE(only_the_agent_loads_cuda_and_only_on_need),
        CASE(agent_starts_early_and_leaves_when_idle),
        CASE(without_an_agent_gpu_memory_is_staged),
        CASE(devices_lists_the_gpus),
        CASE(daemon_without_a_gpu_says_so),
        CASE_WITH("staged_if_the_daemon_has_no_gpu", staged_with_a_reason, &no_gpu),
        CASE_WITH("staged_if_ipc_is_refused", staged_with_a_reason, &no_ipc),
        CASE_WITH("staged_if_the_gpu_is_exclusive", staged_with_a_reason, &no_context),
        CASE_WITH("copies_without_pinning", copies_are_right_with, "CUDA_DOUBLE_FAIL=cuMemHostRegister=2"),
        CASE_WITH("copies_on_an_old_driver", copies_are_right_with, "CUDA_DOUBLE_VERSION=12000"),
        CASE_WITH("copies_if_batches_fail", copies_are_right_with,
                  "CUDA_DOUBLE_FAIL=cuMemcpyBatchAsync_12080=801"),
        CASE(directions_overlap),
        CASE(killed_agent_fails_no_copy),
        CASE(sticky_error_replaces_the_agent),
        CASE(only_the_client_that_faults_again_fails),
        CASE(refused_copy_fails_alone),
        CASE(frozen_agent_holds_up_only_gpu_copies),
        CASE(agent_ignores_the_terminal_and_dies_with_the_daemon),
        CASE(clean_restart_in_mid_copy),
        CASE(clean_restart_needs_no_answer_from_the_agent),
        CASE(clean_restart_of_the_peer_in_mid_copy),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}

#endif
