/* Clients as services meet them: ones that come and go for good, and ones in containers. */
#include <pthread.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "tests/support/census.h"
#include "tests/support/party.h"
#include "tests/support/support.h"

#define SMALL (4 * KIB)
#define LARGE (2 * MIB)
#define VISITORS 8
#define DEAD_CLIENT_MS 1000
/* A daemon's memory includes the stacks and arenas of workers that come and go. The client's heap is exact
 * but for malloc's caches, which are less than the smallest allocation in each round would be. */
#define MEMORY_KEPT MIB
#define HEAP_KEPT (64 * KIB)

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define ROUNDS 800 /* the leak checker needs no more */
#else
#define ROUNDS 10000
#endif

struct watch {
    struct daemon *daemons[2];
    struct census of_daemons[2], own;
    size_t heap;
};

static struct watch watch_new(void)
{
    const struct daemon_options patient = {.arguments = WORDS("--peer-timeout", "30000")};
    return (struct watch){.daemons = {daemon_start(&patient), daemon_start(&patient)}};
}

static void watch_begin(struct watch *watch)
{
    for (size_t i = 0; i < ARRAY_SIZE(watch->daemons); i++)
        watch->of_daemons[i] = census_of_steady(watch->daemons[i]->pid);
    watch->own = census_take(getpid());
    watch->heap = heap_in_use();
}

static void watch_end(const struct watch *watch)
{
    assert_in_range(heap_in_use(), 0, watch->heap + HEAP_KEPT);
    census_await(getpid(), &watch->own, CENSUS_ANY_MEMORY);
    for (size_t i = 0; i < ARRAY_SIZE(watch->daemons); i++)
        census_await(watch->daemons[i]->pid, &watch->of_daemons[i], MEMORY_KEPT);
}

struct visitor {
    const struct watch *watch;
    const struct buffer *far;
    const char *token;
    size_t offset; /* of its word in the far buffer */
    uint64_t rounds;
    pthread_t thread;
};

/* It leaves its region and its attachment to the close. */
static void visit(const struct visitor *visitor, uint64_t round)
{
    uint64_t private, *word = &private;
    gpurdma_client *client;
    gpurdma_region *own, *far;
    must(gpurdma_open(&(struct gpurdma_open_opts){.size = sizeof(struct gpurdma_open_opts),
                                                  .socket = visitor->watch->daemons[round / 2 % 2]->socket},
                      &client));
    if (round % 2)
        must(gpurdma_register(client, word, sizeof(*word), 0, &own));
    else
        must(gpurdma_alloc(client, GPURDMA_HOST, sizeof(*word), (void **)&word, &own));
    *word = round;
    must(gpurdma_attach(client, visitor->token, &far));
    must(copy_now(client, far, visitor->offset, own, 0, sizeof(*word), NULL));
    require(buffer_word(visitor->far, visitor->offset) == round);
    gpurdma_close(client);
}

static void *keep_visiting(void *argument)
{
    const struct visitor *visitor = argument;
    for (uint64_t round = 1; round <= visitor->rounds; round++)
        visit(visitor, round);
    return NULL;
}

/* Several at once, since on a busy machine a round is mostly waiting. */
static void visit_often(struct visitor model, uint64_t rounds)
{
    struct visitor visitors[VISITORS];
    for (size_t i = 0; i < VISITORS; i++) {
        visitors[i] = model;
        visitors[i].offset = i * sizeof(uint64_t);
        visitors[i].rounds = rounds / VISITORS;
        require(pthread_create(&visitors[i].thread, NULL, keep_visiting, &visitors[i]) == 0);
    }
    for (size_t i = 0; i < VISITORS; i++)
        pthread_join(visitors[i].thread, NULL);
}

static void ten_thousand_clients_leave_nothing_behind(void)
{
    struct watch watch = watch_new();
    struct buffer *far = buffer_new(client_open(watch.daemons[1]), MEMORY_SHARED, SMALL, 0);
    struct visitor model = {.watch = &watch, .far = far, .token = share(far->region, READ_WRITE)};
    visit_often(model, ROUNDS / 10);
    watch_begin(&watch);
    visit_often(model, ROUNDS);
    watch_end(&watch);
    assert_int_equal(daemon_number(watch.daemons[0], "regions") + daemon_number(watch.daemons[1], "regions"),
                     1);
}

enum { BATCH = 50, STRIDE = 2 * SMALL }; /* with gaps, or the daemon would make one transfer of a batch */

static void transfer_batch(const struct buffer *near, gpurdma_region *attached, const struct buffer *far,
                           uint64_t seed, bool get)
{
    gpurdma_request requests[BATCH];
    const struct buffer *source = get ? far : near, *target = get ? near : far;
    for (size_t i = 0; i < BATCH; i++) {
        size_t at = i * STRIDE, size = 8 + i * (SMALL / BATCH);
        pattern_fill(source->address + at, size, seed, at);
        requests[i] = copy_start(get ? near->region : attached, at, get ? attached : near->region, at, size,
                                 OPTS(.priority = (int)(i % 3) - 1));
    }
    for (size_t i = 0; i < BATCH; i++) {
        must(result_of(near->client, requests[i]));
        buffer_expect(target, i * STRIDE, 8 + i * (SMALL / BATCH), seed, i * STRIDE);
    }
}

static void hundred_thousand_transfers_leave_nothing_behind(void)
{
    enum { WARM_UP = 200, BATCHES = 100000 / BATCH };
    struct watch watch = watch_new();
    gpurdma_client *client = client_open(watch.daemons[0]);
    struct buffer *nears[2], *fars[4];
    gpurdma_region *attached[4];
    for (size_t i = 0; i < ARRAY_SIZE(fars); i++) {
        enum memory kind = i % 2 ? MEMORY_MALLOC : MEMORY_SHARED;
        fars[i] = buffer_new(client_open(watch.daemons[i / 2]), kind, BATCH * STRIDE, 0);
        attached[i] = buffer_attach(client, fars[i], READ_WRITE);
        if (i < ARRAY_SIZE(nears))
            nears[i] = buffer_new(client, kind, BATCH * STRIDE, 0);
    }
    for (uint64_t batch = 1; batch <= WARM_UP + BATCHES; batch++) {
        transfer_batch(nears[batch / 4 % 2], attached[batch % 4], fars[batch % 4], batch, batch / 8 % 2);
        if (batch == WARM_UP)
            watch_begin(&watch);
    }
    watch_end(&watch);
}

/* Runs the work as the first process of new namespaces, and dies with it, or it with this one. */
static void contain(struct child *parent, int namespaces, child_body *work, const void *argument)
{
    bool entered = unshare(CLONE_NEWUSER | CLONE_NEWPID | CLONE_NEWIPC | CLONE_NEWNS | namespaces) == 0;
    child_tell(parent, entered);
    if (!entered)
        return;
    pid_t inner = (pid_t)must_sys(fork());
    if (!inner) {
        must_sys(prctl(PR_SET_PDEATHSIG, SIGKILL));
        require(getpid() == 1);
        work(parent, argument);
        _exit(0);
    }
    int status;
    must_sys(waitpid(inner, &status, 0));
    _exit(status != 0); /* the leak checker could not fork, now that the namespace's first process is gone */
}

static struct child *container_start(child_body *body, const void *argument, size_t size)
{
    struct child *child = child_start(body, argument, size, NULL);
    if (!child_hear(child))
        skip_because("this system allows no user namespaces");
    return child;
}

struct container {
    char path[256], token[GPURDMA_TOKEN_MAX];
    enum memory kind;
    struct gpurdma_address neighbour, stranger; /* on its node, and on another */
};

static void copy_in_bare_root(struct child *parent, const void *argument)
{
    (void)parent;
    static uint8_t plain[KIB];
    const struct container *container = argument;
    must_sys(chroot(container->path));
    must_sys(chdir("/"));
    must_sys(mount("proc", "/proc", "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC, NULL));
    gpurdma_client *client = client_open_socket("/sock");
    gpurdma_region *far = attach(client, container->token), *staged;
    must(copy_now(client, far, 0, buffer_new(client, MEMORY_SHARED, KIB, 7)->region, 0, KIB, NULL));
    must(gpurdma_register(client, plain, sizeof(plain), 0, &staged));
    must(copy_now(client, staged, 0, far, 0, KIB, NULL));
    must(copy_now(client, far, KIB, staged, 0, KIB, NULL));
}

static void enter_bare_root(struct child *parent, const void *argument)
{
    contain(parent, CLONE_NEWNET, copy_in_bare_root, argument);
}

/* Its own network too, and a root folder with only the socket and its own /proc. */
static void a_container_needs_only_the_socket(void)
{
    struct daemon *daemon = daemon_start(NULL);
    struct buffer *far = buffer_new(client_open(daemon_start(NULL)), MEMORY_SHARED, 2 * KIB, 0);
    struct container container = {0};
    snprintf(container.path, sizeof(container.path), "%s", scratch_folder("root"));
    snprintf(container.token, sizeof(container.token), "%s", share(far->region, READ_WRITE));
    must_sys(mkdir(scoped_text("%s/proc", container.path), 0755));
    must_sys(link(daemon->socket, scoped_text("%s/sock", container.path)));
    child_finish(container_start(enter_bare_root, &container, sizeof(container)));
    buffer_expect(far, 0, KIB, 7, 0);
    buffer_expect(far, KIB, KIB, 7, 0);
}

static const size_t message_bytes[] = {8, 100 * KIB, LARGE};

static void echo_messages(struct party *party, const struct gpurdma_address *address,
                          const struct buffer *buffer)
{
    must(gpurdma_peer_of(party->endpoint, address, &party->other));
    for (size_t i = 0; i < ARRAY_SIZE(message_bytes); i++) {
        must(result_of(party->client, party_recv(party, i, buffer->address, message_bytes[i], NULL)));
        must(result_of(party->client, party_send(party, i, buffer->address, message_bytes[i], NULL)));
    }
}

/* Fetches the far buffer, offers its own copy, answers messages, and waits to be killed. */
static void live_in_container(struct child *parent, const void *argument)
{
    const struct container *container = argument;
    must_sys(mount("proc", "/proc", "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC, NULL));
    struct party party = party_beside(&(struct party){.client = client_open_socket(container->path)}, 0);
    struct buffer *own = buffer_new(party.client, container->kind, LARGE, 0);
    must(copy_now(party.client, own->region, 0, attach(party.client, container->token), 0, LARGE, NULL));
    buffer_expect_all(own, FAR_SEED);
    struct gpurdma_region_info info = region_info(own->region);
    char token[GPURDMA_TOKEN_MAX] = {0};
    must(gpurdma_share(own->region, READ_WRITE, token));
    child_send(parent, &info, sizeof(info));
    child_send(parent, token, sizeof(token));
    child_send(parent, &party.address, sizeof(party.address));
    child_hear(parent);
    buffer_expect_all(own, NEW_SEED);
    echo_messages(&party, &container->neighbour, own);
    echo_messages(&party, &container->stranger, own);
    child_hear(parent);
}

static void enter_container(struct child *parent, const void *argument)
{
    contain(parent, 0, live_in_container, argument);
}

static void check_echoes(const struct party *party)
{
    struct buffer *out = buffer_new(party->client, MEMORY_SHARED, LARGE, 0);
    struct buffer *in = buffer_new(party->client, MEMORY_SHARED, LARGE, 0);
    for (size_t i = 0; i < ARRAY_SIZE(message_bytes); i++) {
        buffer_fill(out, party->other + party->daemon->pid + i);
        must(result_of(party->client, party_send(party, i, out->address, message_bytes[i], NULL)));
        must(result_of(party->client, party_recv(party, i, in->address, message_bytes[i], NULL)));
        require(memcmp(in->address, out->address, message_bytes[i]) == 0);
    }
    buffer_free(in);
    buffer_free(out);
}

struct lodger {
    enum memory kind;
    unsigned way;
};

static void a_client_in_its_own_namespaces_is_served(const void *argument)
{
    const struct lodger *lodger = argument;
    if (lodger->kind >= MEMORY_GPU && gpu_problem())
        skip_because(gpu_problem());
    struct daemon *home = daemon_start(NULL);
    struct party others[] = {party_new(home, 0), party_new(daemon_start(NULL), 0)};
    struct buffer *far = buffer_new(others[1].client, MEMORY_SHARED, LARGE, FAR_SEED);
    struct container container = {
        .kind = lodger->kind, .neighbour = others[0].address, .stranger = others[1].address};
    snprintf(container.path, sizeof(container.path), "%s", home->socket);
    snprintf(container.token, sizeof(container.token), "%s", share(far->region, GPURDMA_READ));
    struct child *child = container_start(enter_container, &container, sizeof(container));

    struct gpurdma_region_info info;
    char token[GPURDMA_TOKEN_MAX];
    struct party contained;
    child_receive(child, &info, sizeof(info));
    child_receive(child, token, sizeof(token));
    child_receive(child, &contained.address, sizeof(contained.address));
    require(info.ways & lodger->way && (info.ways != GPURDMA_WAY_STAGED || info.why[0]));
    gpurdma_region *inside = attach(others[1].client, token);
    buffer_fill(far, NEW_SEED);
    must(copy_now(others[1].client, inside, 0, far->region, 0, LARGE, NULL));
    child_tell(child, 0);

    gpurdma_request receives[ARRAY_SIZE(others)], watch;
    for (size_t i = 0; i < ARRAY_SIZE(others); i++) {
        others[i].other = party_peer(&others[i], &contained);
        check_echoes(&others[i]);
        receives[i] = party_recv(&others[i], 9, NULL, 0, NULL);
    }
    must(gpurdma_watch(inside, NULL, &watch));
    process_kill(child->process);
    wait_within(DEAD_CLIENT_MS + SLACK_MS, daemon_number(home, "clients") == 1);
    assert_int_equal(daemon_number(home, "regions"), 0);
    must_fail(EOWNERDEAD, result_of(others[1].client, watch));
    for (size_t i = 0; i < ARRAY_SIZE(others); i++)
        must_fail(EOWNERDEAD, result_of(others[i].client, receives[i]));
}

int main(int argc, char **argv)
{
    /* A legacy IPC handle need not cross a PID namespace, whereas a descriptor does. */
    static const struct lodger shared = {MEMORY_SHARED, GPURDMA_WAY_SHARED},
                               heap = {MEMORY_MALLOC, GPURDMA_WAY_STAGED},
                               gpu = {MEMORY_GPU, GPURDMA_WAY_IPC},
                               cuda_malloc = {MEMORY_GPU_INTERIOR, GPURDMA_WAY_IPC | GPURDMA_WAY_STAGED};
    const struct test_case cases[] = {
        CASE(ten_thousand_clients_leave_nothing_behind),
        CASE(hundred_thousand_transfers_leave_nothing_behind),
        CASE(a_container_needs_only_the_socket),
        CASE_IN(a_client_in_its_own_namespaces_is_served, shared),
        CASE_IN(a_client_in_its_own_namespaces_is_served, heap),
        CASE_IN(a_client_in_its_own_namespaces_is_served, gpu),
        CASE_IN(a_client_in_its_own_namespaces_is_served, cuda_malloc),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
