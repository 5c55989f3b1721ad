/* Every allocation on the set-up paths fails in turn: alone, and then with all that follow it for a while. */
#include <fcntl.h>
#include <pthread.h>

#include "tests/scarcity/sweep.h"
#include "tests/support/party.h"

#define BYTES (4 * KIB)
#define JOIN_MS 15000
#define LARGE_BYTES (600 * KIB)

struct memory_at {
    void *address;
    gpurdma_region *region;
};

static void close_client(void *client)
{
    gpurdma_close(client);
}

static gpurdma_client *open_client(struct stage *stage, const struct daemon *daemon)
{
    gpurdma_client *client = NULL;
    struct gpurdma_open_opts opts = {.size = sizeof(opts), .socket = daemon->socket};
    attempt_into(stage, client, gpurdma_open(&opts, &client));
    return cleanup_add(close_client, client);
}

static struct memory_at allocate(struct stage *stage, gpurdma_client *client, int device)
{
    struct memory_at made = {0};
    attempt_into(stage, made, gpurdma_alloc(client, device, BYTES, &made.address, &made.region));
    return made;
}

static gpurdma_region *register_bytes(struct stage *stage, gpurdma_client *client, void *address)
{
    gpurdma_region *region = NULL;
    attempt_into(stage, region, gpurdma_register(client, address, BYTES, 0, &region));
    return region;
}

static gpurdma_region *attach_token(struct stage *stage, gpurdma_client *client, const char *token)
{
    gpurdma_region *region = NULL;
    attempt_into(stage, region, gpurdma_attach(client, token, &region));
    return region;
}

static void copy(struct stage *stage, gpurdma_client *client, gpurdma_region *dst, gpurdma_region *src)
{
    attempt(stage, copy_now(client, dst, 0, src, 0, BYTES, NULL));
}

/* Copies there, and back to wiped memory. */
static void round_trip(struct stage *stage, gpurdma_client *client, struct memory_at near,
                       gpurdma_region *other)
{
    pattern_fill(near.address, BYTES, NEW_SEED, 0);
    copy(stage, client, other, near.region);
    memset(near.address, 0, BYTES);
    copy(stage, client, near.region, other);
    assert_int_equal(pattern_match(near.address, BYTES, NEW_SEED, 0), BYTES);
}

static void regions(struct stage *stage)
{
    void *plain = scoped_alloc(BYTES);
    scarcity_begins(stage);
    gpurdma_client *client = open_client(stage, stage->near);
    struct memory_at shared = allocate(stage, client, GPURDMA_HOST);
    gpurdma_region *staged = register_bytes(stage, client, plain);
    round_trip(stage, client, shared, staged);
    attempt(stage, gpurdma_release(staged));
}

static void files(struct stage *stage)
{
    static int fd = -1;
    if (fd < 0)
        fd = must_sys(open(scratch_file("data", ""), O_RDWR | O_CLOEXEC));
    gpurdma_client *client = open_client(stage, stage->near);
    struct memory_at shared = allocate(stage, client, GPURDMA_HOST);
    gpurdma_region *file = NULL;
    scarcity_begins(stage);
    attempt_into(stage, file, gpurdma_register_file(client, fd, 0, BYTES, &file));
    round_trip(stage, client, shared, file);
}

static void tokens(struct stage *stage)
{
    gpurdma_client *client = open_client(stage, stage->near);
    struct memory_at near = allocate(stage, client, GPURDMA_HOST),
                     far = allocate(stage, client, GPURDMA_HOST);
    char token[GPURDMA_TOKEN_MAX] = "";
    uint64_t lease = 0;
    gpurdma_request request = 0;
    scarcity_begins(stage);
    attempt_into(stage, token, gpurdma_share(far.region, READ_WRITE, token));
    attempt_into(stage, lease, gpurdma_lease_open(client, &lease));
    gpurdma_region *attached = attach_token(stage, client, token);
    round_trip(stage, client, near, attached);
    attempt(stage, copy_now(client, attached, 0, near.region, 0, BYTES, OPTS(.lease = lease)));
    attempt_into(stage, request, gpurdma_lease_close(client, lease, NULL, &request));
    completion_of(client, request);
    attempt(stage, gpurdma_lease_open(client, &lease));
    attempt(stage, gpurdma_revoke(far.region, token));
    scarcity_ends(stage);
    require(copy_now(client, attached, 0, near.region, 0, BYTES, NULL) < 0);
}

static void prepared_copies(struct stage *stage)
{
    gpurdma_client *client = open_client(stage, stage->near);
    struct memory_at from = allocate(stage, client, GPURDMA_HOST), to = allocate(stage, client, GPURDMA_HOST);
    static const uint64_t pages[] = {2, 0, 3};
    const struct gpurdma_layout src = {sizeof(src), .region = from.region, .bytes = 3 * KIB};
    const struct gpurdma_layout dst = {sizeof(dst), GPURDMA_LAYOUT_PAGES, .region = to.region, .bytes = KIB,
                                       .count = 3,  .pages = pages,       .page_stride = KIB};
    gpurdma_prepared *prepared = NULL;
    gpurdma_queue *queue = NULL;
    gpurdma_request request = 0;
    char *text = NULL;
    pattern_fill(from.address, BYTES, NEW_SEED, 0);
    scarcity_begins(stage);
    attempt_into(stage, queue, gpurdma_queue_open(client, &queue));
    attempt(stage, gpurdma_queue_fd(queue));
    attempt_into(stage, prepared,
                 gpurdma_prepare((const struct gpurdma_layout *[]){&dst}, 1, &src, &prepared));
    attempt(stage, gpurdma_replay(prepared, NULL, &request) ?: result_of(client, request));
    assert_int_equal(pattern_match(to.address, KIB, NEW_SEED, KIB), KIB);
    attempt_into(stage, text, gpurdma_explain(&dst, &src, NULL, 0, &text));
    expect_text(cleanup_add(free, text), "memcpy");
}

/* With a new daemon, this dials. */
static void remote_copies(struct stage *stage)
{
    struct buffer *far = buffer_new(client_open(stage->far), MEMORY_MALLOC, BYTES, 0);
    const char *token = share(far->region, READ_WRITE);
    gpurdma_client *client = open_client(stage, stage->near);
    struct memory_at near = allocate(stage, client, GPURDMA_HOST);
    scarcity_begins(stage);
    round_trip(stage, client, near, attach_token(stage, client, token));
}

static void names(struct stage *stage)
{
    struct buffer *far = buffer_new(client_open(stage->far), MEMORY_SHARED, BYTES, 0);
    const char *token = share(far->region, READ_WRITE), *name = scoped_text("%s/name", stage->far->address);
    gpurdma_client *client = open_client(stage, stage->near);
    char found[GPURDMA_TOKEN_MAX] = "";
    scarcity_begins(stage);
    attempt(stage, gpurdma_publish_token(far->client, "name", token));
    attempt_into(stage, found, gpurdma_lookup_token(client, name, PATIENCE_MS, found));
    assert_string_equal(found, token);
    attempt(stage, gpurdma_unpublish(far->client, "name"));
}

/* Once one of the two has failed, the other may wait in vain. Returns the first failure. */
static int await_both(gpurdma_client *const clients[2], gpurdma_request requests[2])
{
    int result = 0;
    for (uint64_t began = clock_now(), turn = 0; requests[0] || requests[1]; turn ^= 1) {
        require(ms_since(began) < PATIENCE_MS);
        int status = requests[turn] ? gpurdma_wait(clients[turn], requests[turn], 1) : -EINPROGRESS;
        if (status == -EINPROGRESS)
            continue;
        requests[turn] = 0;
        if (status && !result && requests[!turn])
            gpurdma_cancel(clients[!turn], requests[!turn]);
        result = result ?: status;
    }
    return result;
}

static int pass_message(struct stage *stage, const struct party parties[2], size_t bytes)
{
    static uint8_t sent[LARGE_BYTES], received[LARGE_BYTES];
    static uint64_t tag;
    gpurdma_request requests[2] = {0};
    pattern_fill(sent, bytes, ++tag, 0);
    attempt_into(stage, requests[1],
                 gpurdma_recv(parties[1].endpoint, parties[1].other, tag, GPURDMA_EXACT_TAG, received, bytes,
                              NULL, &requests[1]));
    attempt_into(stage, requests[0],
                 gpurdma_send(parties[0].endpoint, parties[0].other, tag, sent, bytes, NULL, &requests[0]));
    int status = await_both((gpurdma_client *[]){parties[0].client, parties[1].client}, requests);
    require(status < 0 || memcmp(sent, received, bytes) == 0);
    return status;
}

static int converse(struct stage *stage, gpurdma_client *const clients[2])
{
    struct party parties[2] = {{.client = clients[0]}, {.client = clients[1]}};
    for (struct party *party = parties; party < parties + 2; party++) {
        attempt_into(stage, party->endpoint, gpurdma_endpoint_open(party->client, NULL, &party->endpoint));
        attempt_into(stage, party->address, gpurdma_endpoint_address(party->endpoint, &party->address));
    }
    for (int i = 0; i < 2; i++)
        attempt_into(stage, parties[i].other,
                     gpurdma_peer_of(parties[i].endpoint, &parties[!i].address, &parties[i].other));
    int status = 0;
    for (size_t bytes = 8; bytes && status != -EOWNERDEAD; bytes = bytes == 8 ? LARGE_BYTES : 0)
        attempt(stage, (status = pass_message(stage, parties, bytes)) == -EOWNERDEAD ? 0 : status);
    return status;
}

static void messages(struct stage *stage)
{
    gpurdma_client *const clients[2] = {open_client(stage, stage->near), open_client(stage, stage->far)};
    /* Two known limits: a client that its daemon cannot answer is disconnected, and one that cannot map a
     * pair may leave it unexplained. The peer then takes the endpoint for gone. */
    stage->tolerated = EOWNERDEAD;
    scarcity_begins(stage);
    attempt(stage, converse(stage, clients));
}

struct member {
    gpurdma_group *group, *other;
    struct gpurdma_address rank_zero;
    int status;
};

/* A rank that fails may never have reached the other. */
static void *connect_member(void *argument)
{
    struct member *member = argument;
    if ((member->status = gpurdma_group_connect(member->group, &member->rank_zero)) < 0)
        gpurdma_group_abort(member->other);
    return NULL;
}

static int connect_both(gpurdma_group *const groups[2])
{
    struct member members[2] = {{.group = groups[0], .other = groups[1]},
                                {.group = groups[1], .other = groups[0]}};
    pthread_t thread;
    must(gpurdma_group_address(groups[0], &members[0].rank_zero));
    members[1].rank_zero = members[0].rank_zero;
    must(-pthread_create(&thread, NULL, connect_member, &members[1]));
    connect_member(&members[0]);
    pthread_join(thread, NULL);
    return members[0].status ?: members[1].status;
}

static int sum_in_a_group(struct stage *stage, gpurdma_client *const clients[2])
{
    gpurdma_group *groups[2] = {0};
    gpurdma_request requests[2] = {0};
    const struct gpurdma_group_opts opts = {sizeof(opts), .join_timeout_ms = JOIN_MS};
    int64_t values[2] = {3, 4};
    for (int rank = 0; rank < 2; rank++)
        attempt_into(stage, groups[rank], gpurdma_group_open(clients[rank], rank, 2, &opts, &groups[rank]));
    int status = connect_both(groups);
    for (int rank = 0; rank < 2 && !status; rank++)
        status = gpurdma_allreduce(groups[rank], &values[rank], &values[rank], 1, GPURDMA_INT64, GPURDMA_SUM,
                                   NULL, &requests[rank]);
    if (!status)
        status = await_both(clients, requests);
    require(status < 0 || (values[0] == 7 && values[1] == 7));
    gpurdma_group_close(groups[0]);
    gpurdma_group_close(groups[1]);
    return status == -EOWNERDEAD || status == -ECANCELED ? -ENOMEM : status; /* the other rank has given up */
}

static void groups(struct stage *stage)
{
    gpurdma_client *const clients[2] = {open_client(stage, stage->near), open_client(stage, stage->far)};
    scarcity_begins(stage);
    attempt(stage, sum_in_a_group(stage, clients));
}

static void open_queues(struct stage *stage, int ordinal)
{
    gpurdma_client *client = open_client(stage, stage->near);
    gpurdma_region *region = allocate(stage, client, GPURDMA_HOST).region;
    const struct gpurdma_device_opts opts = {sizeof(opts),       ordinal,           .depth = 8,
                                             .regions = &region, .region_count = 1, .notifications = region};
    struct {
        gpurdma_device *device;
        struct gpurdma_device_view view;
    } made = {0};
    scarcity_begins(stage);
    attempt_into(stage, made, gpurdma_device_open(client, &opts, &made.device, &made.view));
    attempt(stage, gpurdma_device_reset(made.device));
    must(gpurdma_device_close(made.device));
}

static void device_queues(struct stage *stage)
{
    open_queues(stage, gpu_problem() ? GPURDMA_HOST : 0);
}

/* With a new daemon, this starts the agent and makes the staging pool. */
static void gpu_copies(struct stage *stage)
{
    if (gpu_problem())
        skip_because(gpu_problem());
    gpurdma_client *client = open_client(stage, stage->near);
    struct memory_at near = allocate(stage, client, GPURDMA_HOST);
    scarcity_begins(stage);
    round_trip(stage, client, near, allocate(stage, client, 0).region);
}

#define SWEEP(title, ...) CASE_WITH(title, sweep, (&(struct story){__VA_ARGS__}))
#define ON_ONE_NODE(story, ...)                                                                              \
    SWEEP(#story "/library", story, .victim = LIBRARY, __VA_ARGS__),                                         \
        SWEEP(#story "/daemon", story, .victim = NEAR_DAEMON, __VA_ARGS__)
#define IN_TWO_DAEMONS(story, ...)                                                                           \
    SWEEP(#story "/near", story, NEAR_DAEMON, .two_nodes = true, __VA_ARGS__),                               \
        SWEEP(#story "/far", story, FAR_DAEMON, .two_nodes = true, __VA_ARGS__)
#define REMOTE_LIBRARY(story, ...)                                                                           \
    SWEEP(#story "/remote_library", story, LIBRARY, .two_nodes = true, __VA_ARGS__)

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(sweep_daemon_start),
        ON_ONE_NODE(regions),
        ON_ONE_NODE(files),
        ON_ONE_NODE(tokens),
        ON_ONE_NODE(prepared_copies),
        ON_ONE_NODE(device_queues),
        ON_ONE_NODE(names),
        IN_TWO_DAEMONS(names),
        REMOTE_LIBRARY(remote_copies),
        IN_TWO_DAEMONS(remote_copies, .cold = true, .stride = 3),
        ON_ONE_NODE(messages, .stride = 1),
        REMOTE_LIBRARY(messages, .stride = 1),
        IN_TWO_DAEMONS(messages, .stride = 1),
        ON_ONE_NODE(groups, .stride = 11),
        REMOTE_LIBRARY(groups, .stride = 11),
        IN_TWO_DAEMONS(groups, .stride = 11),
        SWEEP("gpu_copies/library", gpu_copies, .victim = LIBRARY),
        SWEEP("gpu_copies/daemon", gpu_copies, NEAR_DAEMON, .cold = true, .stride = 3),
        SWEEP("gpu_copies/agent", gpu_copies, AGENT, .cold = true, .stride = 2),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
