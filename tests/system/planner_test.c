/* Explaining plans, calibrating costs, and the reports of the topology and the transfers. */
#include <sys/stat.h>

#include "tests/support/raw_client.h"
#include "tests/support/support.h"

#define expect_in(text, part) expect_in_at(__LINE__, text, part)

static void expect_in_at(int line, const char *text, const char *part)
{
    if (!strstr(text, part))
        fail_at(__FILE__, line, "no '%s' in:\n%s", part, text);
}

static const char *text_of(const struct daemon *daemon, const char *const *arguments)
{
    struct output output = daemon_ctl(daemon, arguments);
    if (output.status || *output.err)
        fail_because("status %d: %s%s", output.status, output.out, output.err);
    return output.out;
}

static json_t *json_of(const struct daemon *daemon, const char *const *arguments)
{
    return json_parse(text_of(daemon, words_join(arguments, WORDS("--json"))));
}

static void expect_refusal(const struct daemon *daemon, int status, const char *part,
                           const char *const *arguments)
{
    struct output output = daemon_ctl(daemon, arguments);
    expect_in(output.err, part);
    assert_int_equal(output.status, status);
}

static const char *words_at(json_t *json, const char *path)
{
    const char *words = "";
    for (size_t i = 0; i < json_array_size(json_at(json, path)); i++)
        words =
            scoped_text("%s%s%s", words, i ? " " : "", json_text_at(json, scoped_text("%s.%zu", path, i)));
    return words;
}

/* With a piece length, the pieces lie that far apart. */
static struct gpurdma_layout layout_of(gpurdma_region *region, uint64_t size, uint64_t piece)
{
    struct gpurdma_layout layout = {.size = sizeof(layout), .region = region, .bytes = piece ?: size};
    if (piece) {
        layout.kind = GPURDMA_LAYOUT_STRIDED;
        layout.dim_count = 1;
        layout.dims[0] = (struct gpurdma_dim){size / piece, 2 * piece};
    }
    return layout;
}

static const char *explained(struct gpurdma_layout dst, struct gpurdma_layout src,
                             const struct gpurdma_copy_opts *opts, unsigned flags)
{
    char *text;
    must(gpurdma_explain(&dst, &src, opts, flags, &text));
    return cleanup_add(free, text);
}

static json_t *explanation(struct gpurdma_layout dst, struct gpurdma_layout src,
                           const struct gpurdma_copy_opts *opts)
{
    return json_parse(explained(dst, src, opts, GPURDMA_EXPLAIN_JSON));
}

static void the_explained_path_is_the_one_taken(const void *setting)
{
    struct scene scene = scene_new(setting, 2 * MIB);
    struct gpurdma_layout near = layout_of(scene.near->region, MIB, 64),
                          far = layout_of(scene.attached, MIB, 0);
    json_t *plans[] = {explanation(far, near, NULL), explanation(near, far, NULL)};
    scene_expect_untouched(&scene);
    for (int get = 0; get < 2; get++) {
        gpurdma_request request;
        must(gpurdma_copy_layout(get ? &near : &far, get ? &far : &near, NULL, &request));
        struct gpurdma_completion done = completion_of(scene.client, request);
        assert_int_equal(done.status, 0);
        assert_string_equal(words_at(plans[get], "plan.path"), path_text(&done));
        assert_int_equal(json_number_at(plans[get], get ? "destination.piece_bytes" : "source.piece_bytes"),
                         64);
        assert_string_equal(json_text_at(plans[get], "plan.costs"), "defaults");
    }
    if (scene.near->kind == MEMORY_MALLOC)
        expect_in(explained(far, near, NULL, 0), region_info(scene.near->region).why);
}

static void packing_is_explained_and_can_be_forced(void)
{
    struct scene scene = scene_new(&two_nodes, 8 * MIB);
    struct gpurdma_layout far = layout_of(scene.attached, 4 * MIB, 0);
    struct gpurdma_layout tiny = layout_of(scene.near->region, 4 * MIB, 8);
    struct gpurdma_layout pages = layout_of(scene.near->region, 4 * MIB, 16 * KIB);
    json_t *packed = explanation(far, tiny, NULL);
    assert_string_equal(json_text_at(packed, "plan.source_packed_by"), "tcp");
    assert_true(json_is_null(json_at(packed, "plan.destination_packed_by")));
    assert_string_equal(json_text_at(packed, "plan.bottleneck"), "this node's engine");
    assert_true(json_real_value(json_at(packed, "alternatives.0.estimated_us")) >
                json_real_value(json_at(packed, "plan.estimated_us")));
    expect_in(explained(far, tiny, NULL, 0), "not chosen");

    json_t *forced = explanation(far, tiny, OPTS(.flags = GPURDMA_NO_PACK_SRC, .chunk_bytes = 5000));
    assert_true(json_is_null(json_at(forced, "plan.source_packed_by")));
    assert_int_equal(json_number_at(forced, "plan.chunk_bytes"), 5000);
    expect_in(words_at(forced, "reasons"), "not be packed");

    expect_in(explained(far, pages, NULL, 0), "without a copy");
    gpurdma_request request;
    must(gpurdma_copy_layout(&far, &pages, NULL, &request));
    must(result_of(scene.client, request));
    assert_int_equal(daemon_counter(scene.near_daemon, "tcp_zero_copy_bytes"), 4 * MIB);
}

static void explaining_waits_for_a_peer_and_names_its_limits(void)
{
    struct scene scene = scene_new(&two_nodes, MIB);
    gpurdma_client *client = client_open(daemon_start(NULL));
    gpurdma_region *far, *own = buffer_new(client, MEMORY_SHARED, MIB, 1)->region;
    must(gpurdma_attach_set(client, scene.token, GPURDMA_ATTACH_NO_WAIT, &far, 1));
    struct gpurdma_layout dst = layout_of(far, 3 * KIB, 0);
    assert_string_equal(words_at(explanation(dst, layout_of(own, 3 * KIB, 0), NULL), "plan.path"), "tcp");

    json_t *forwarded =
        explanation(dst, layout_of(buffer_attach(client, scene.near, READ_WRITE), 3 * KIB, 0), NULL);
    assert_true(json_is_null(json_at(forwarded, "plan")));
    expect_in(words_at(forwarded, "reasons"), "the source's daemon plans");

    struct gpurdma_piece pieces[] = {{own, 0, KIB},
                                     {buffer_new(client, MEMORY_MALLOC, MIB, 1)->region, 0, 2 * KIB}};
    struct gpurdma_layout list = {
        .size = sizeof(list), .kind = GPURDMA_LAYOUT_PIECES, .pieces = pieces, .count = 2};
    json_t *first = explanation(dst, list, NULL);
    assert_int_equal(json_number_at(first, "bytes"), KIB);
    assert_int_equal(json_number_at(first, "copy_bytes"), 3 * KIB);
    expect_in(words_at(first, "reasons"), "first pair");
    expect_in(explained(layout_of(far, 0, 0), layout_of(own, 0, 0), NULL, 0), "no bytes");
}

static void what_cannot_be_copied_is_not_explained(void)
{
    struct scene scene = scene_new(&two_nodes, MIB);
    struct gpurdma_layout far = layout_of(scene.attached, MIB, 0),
                          near = layout_of(scene.near->region, MIB, 0);
    struct gpurdma_layout shorter = layout_of(scene.near->region, KIB, 0);
    char *text = NULL;
    must_fail(EINVAL, gpurdma_explain(&far, &near, NULL, 0, NULL));
    must_fail(EINVAL, gpurdma_explain(NULL, &near, NULL, 0, &text));
    must_fail(EINVAL, gpurdma_explain(&far, &near, NULL, 2, &text));
    must_fail(EINVAL, gpurdma_explain(&far, &shorter, NULL, 0, &text));
    must_fail(EOPNOTSUPP,
              gpurdma_explain(&far, &near, OPTS(.avoid_channels = GPURDMA_CHANNEL_TCP), 0, &text));
    must(gpurdma_revoke(scene.far->region, scene.token));
    must_fail(EKEYREVOKED, gpurdma_explain(&far, &near, NULL, 0, &text));
    assert_null(text);
}

static void like_copies_share_a_plan(void)
{
    struct scene scene = scene_new(&one_node, MIB);
    must(copy_now(scene.client, scene.attached, 0, scene.near->region, 0, MIB, NULL));
    assert_int_equal(daemon_counter(scene.near_daemon, "plans_searched"), 1);
    for (uint64_t size = MIB; size > MIB / 2; size -= 9999)
        must(copy_now(scene.client, scene.attached, 0, scene.near->region, 0, size, NULL));
    assert_int_equal(daemon_counter(scene.near_daemon, "plans_searched"), 1);
}

static void ctl_explains_every_kind_of_side(void)
{
    struct scene scene = scene_new(&two_nodes, MIB);
    const struct daemon *daemon = scene.near_daemon;
    const char *file = scratch_file("data", "twelve bytes");
    json_t *put = json_of(daemon, WORDS("explain", "malloc", scene.token, "--dst-piece", "48"));
    assert_string_equal(words_at(put, "plan.path"), "staged tcp");
    assert_int_equal(json_number_at(put, "bytes"), MIB / 2 / 48 * 48);
    assert_int_equal(json_number_at(json_of(daemon, WORDS("explain", file, "shared")), "bytes"), 12);
    expect_in(text_of(daemon, WORDS("explain", "shared", file, "--size", "1M", "--src-piece", "8")),
              "memcpy -> file, source packed by memcpy");
    assert_string_equal(file_text(file), "twelve bytes");

    expect_refusal(daemon, 2, "explain needs SRC DST", WORDS("explain", "shared"));
    expect_refusal(daemon, 2, "--src-piece takes", WORDS("explain", "shared", "shared", "--src-piece", "0"));
    expect_refusal(daemon, 1, "name a whole token", WORDS("explain", "shared", "gpu:x"));
    expect_refusal(
        daemon, 1, "multiple of 24",
        WORDS("explain", "shared", "shared", "--size", "1M", "--src-piece", "8", "--dst-piece", "12"));
}

static double cost_in(const struct daemon *daemon, const char *channel, const char *term)
{
    json_t *channels = json_at(daemon_report(daemon, "topology"), "channels");
    for (size_t i = 0; i < json_array_size(channels); i++)
        if (!strcmp(json_text_at(json_array_get(channels, i), "name"), channel))
            return json_number_value(json_at(json_array_get(channels, i), scoped_text("costs.%s", term)));
    fail_because("there is no channel %s", channel);
}

static void calibration_takes_effect_and_can_be_kept(void)
{
    struct scene scene = scene_new(&two_nodes, MIB);
    const struct daemon *daemon = scene.near_daemon;
    const char *folder = scratch_folder("disk");
    const char *section = text_of(daemon, WORDS("calibrate", scene.token, "--folder", folder));
    must_sys(rmdir(folder)); /* so nothing was left in it */
    expect_in(section, "\n# verbs was not measured: no RDMA rail");
    assert_string_equal(json_text_at(json_of(daemon, WORDS("explain", "malloc", scene.token)), "plan.costs"),
                        "measured");

    const struct daemon *configured = daemon_start(
        &(struct daemon_options){.arguments = WORDS("--config", scratch_file("costs.conf", section))});
    for (const char *const *channel = WORDS("memcpy", "staged", "file", "tcp"); *channel; channel++) {
        double rate = cost_in(daemon, *channel, "mib_per_s");
        expect_in(section, scoped_text("\n%s.mib_per_s = %.2f\n", *channel, rate));
        assert_true(cost_in(configured, *channel, "mib_per_s") == rate);
    }
}

static void a_gpu_is_calibrated_and_explained(void)
{
    if (gpu_problem())
        skip_because(gpu_problem());
    const struct daemon *daemon = daemon_start(NULL);
    json_t *plan = json_of(daemon, WORDS("explain", "gpu:0", "gpu:0", "--size", "1M", "--src-piece", "4K"));
    assert_string_equal(json_text_at(plan, "plan.source_packed_by"), "gpu");
    json_t *report = json_of(daemon, WORDS("calibrate", "--size", "1M"));
    assert_null(json_at(report, "not_measured.gpu"));
    expect_in(json_text_at(report, "not_measured.tcp"), "token");
    assert_true(json_number_value(json_object_get(json_at(report, "costs"), "gpu.device_mib_per_s")) ==
                cost_in(daemon, "gpu", "device_mib_per_s"));
    assert_true(daemon_counter(daemon, "gpu_kernels") > 0);
}

static void calibrate_refuses_what_it_cannot_use(void)
{
    struct scene scene = scene_new(&one_node, MIB);
    const struct daemon *daemon = scene.near_daemon;
    expect_refusal(daemon, 1, "on another node", WORDS("calibrate", scene.token));
    expect_refusal(daemon, 1, "at least 1 MiB", WORDS("calibrate", "--size", "4K"));
    expect_refusal(daemon, 1, "writable folder",
                   WORDS("calibrate", "--size", "1M", "--folder", scratch_path("no")));
    scene_expect_untouched(&scene);
    assert_null(strstr(text_of(daemon, WORDS("topology")), "measured"));
}

static int set_costs(struct raw_client *raw, const char *name, double value)
{
    Ctl__Cost good = CTL__COST__INIT, other = CTL__COST__INIT, *costs[] = {&good, &other};
    good.name = "tcp.mib_per_s";
    good.value = 7;
    other.name = (char *)name;
    other.value = value;
    Ctl__SetCosts body = CTL__SET_COSTS__INIT;
    body.costs = costs;
    body.n_costs = ARRAY_SIZE(costs);
    Ctl__Call call = CTL__CALL__INIT;
    call.body_case = CTL__CALL__BODY_SET_COSTS;
    call.set_costs = &body;
    return raw_call(raw, &call, NULL, 0)->status;
}

static void bad_costs_change_nothing(void)
{
    const struct daemon *daemon = daemon_start(NULL);
    assert_int_equal(set_costs(raw_open(daemon), "tcp.piece_ns", 1), -EPERM);
    struct raw_client *raw =
        raw_open(&(struct daemon){.socket = scoped_text("%s" ADMIN_SUFFIX, daemon->socket)});
    assert_int_equal(set_costs(raw, "tcp.piece_ns", __builtin_nan("")), -EINVAL);
    assert_int_equal(set_costs(raw, "udp.piece_ns", 1), -EINVAL);
    assert_true(cost_in(daemon, "tcp", "mib_per_s") != 7);
    assert_int_equal(set_costs(raw, "tcp.piece_ns", 1), 0);
    assert_true(cost_in(daemon, "tcp", "mib_per_s") == 7);

    const char *file = scratch_file("bad.conf", "[costs]\ntcp.piece_ns = fast\n");
    struct output output = run_program(
        WORDS(beside_program("../bin/gpurdmad"), "--socket", scratch_path("socket"), "--config", file), NULL);
    assert_int_equal(output.status, 2);
    expect_in(output.err, ":2: 'tcp.piece_ns' needs a number");
}

/* The daemon learns a client's user when it connects. */
static void set_costs_as_nobody(struct child *parent, const void *socket_name)
{
    (void)parent;
    const uid_t nobody = 65534;
    char *folder = scoped_text("%s", (const char *)socket_name), *name = strrchr(folder, '/');
    *name++ = '\0';
    must_sys(chmod(socket_name, 0666));
    must_sys(chmod(folder, 0711));
    must_sys(chdir(folder));
    must_sys(seteuid(nobody));
    struct raw_client *raw = raw_connect(&(struct daemon){.socket = name});
    must_sys(seteuid(0));
    require(raw_hello(raw, CONTROL_VERSION_OLDEST, CONTROL_VERSION)->status == 0);
    require(set_costs(raw, "tcp.piece_ns", 1) == -EPERM);
}

static void other_users_cannot_set_costs(void)
{
    if (geteuid() != 0)
        skip_because("only root can become another user");
    const struct daemon *daemon = daemon_start(NULL);
    child_finish(child_start(set_costs_as_nobody, daemon->socket, strlen(daemon->socket) + 1, NULL));
    assert_true(cost_in(daemon, "tcp", "mib_per_s") != 7);
}

static void the_topology_has_memories_channels_and_peers(void)
{
    struct scene scene = scene_new(&two_nodes_staged, MIB);
    json_t *topology = daemon_report(scene.near_daemon, "topology");
    assert_string_equal(json_text_at(topology, "memories.3.way"), "staged");
    assert_int_equal(json_number_at(topology, "memories.3.bytes"), MIB);
    assert_string_equal(words_at(topology, "channels.2.reaches"), "shared direct");
    assert_true(json_is_false(json_at(topology, "channels.2.usable")));
    assert_string_equal(words_at(topology, "peers.0.channels"), "tcp");
    expect_in(text_of(scene.near_daemon, WORDS("topology")), "tcp.zero_copy_mib_per_s");

    const char *dot = text_of(scene.near_daemon, WORDS("topology", "--dot"));
    expect_in(dot, scoped_text("peers0 [shape=ellipse, label=\"%s\\nup\"];", scene.far_daemon->address));
    expect_in(dot, "memories0 -- peers0 [label=\"tcp");
    expect_in(dot, "memories3 -- memories0 [label=\"staged");
    assert_null(strstr(dot, "verbs"));
}

static void transfers_show_their_progress(void)
{
    struct scene scene = scene_new(&relayed, 32 * MIB);
    const struct daemon *daemon = scene.near_daemon;
    assert_string_equal(text_of(daemon, WORDS("transfers")), "no transfers\n");
    gpurdma_request request = scene_stalled(&scene, false, OPTS(.priority = GPURDMA_PRIORITY_BULK));
    json_t *rows = json_at(daemon_report(daemon, "transfers"), "transfers"), *row = json_array_get(rows, 0);
    assert_int_equal(json_array_size(rows), 1);
    assert_int_equal(json_number_at(row, "request"), request);
    assert_string_equal(json_text_at(row, "kind"), "copy");
    assert_string_equal(json_text_at(row, "priority"), "bulk");
    assert_string_equal(json_text_at(row, "state"), "moving");
    assert_string_equal(words_at(row, "path"), "tcp");
    assert_int_equal(json_number_at(row, "bytes"), scene.size);
    assert_in_range(json_number_at(row, "done_bytes"), 0, scene.size - 1);
    expect_in(text_of(daemon, WORDS("transfers")), json_text_at(row, "peer"));
    must(gpurdma_cancel(scene.client, request));
    expect_unsettled(scene.client, request);
    wait_until(json_array_size(json_at(daemon_report(daemon, "transfers"), "transfers")) == 0);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASES_EVERYWHERE(the_explained_path_is_the_one_taken),
        CASE(packing_is_explained_and_can_be_forced),
        CASE(explaining_waits_for_a_peer_and_names_its_limits),
        CASE(what_cannot_be_copied_is_not_explained),
        CASE(like_copies_share_a_plan),
        CASE(ctl_explains_every_kind_of_side),
        CASE(calibration_takes_effect_and_can_be_kept),
        CASE(a_gpu_is_calibrated_and_explained),
        CASE(calibrate_refuses_what_it_cannot_use),
        CASE(bad_costs_change_nothing),
        CASE(other_users_cannot_set_costs),
        CASE(the_topology_has_memories_channels_and_peers),
        CASE(transfers_show_their_progress),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
