/* How groups form and break, and that every rank learns which one was at fault. */
#include <pthread.h>
#include <sys/mman.h>

#include "tests/support/census.h"
#include "tests/support/ranks.h"
#include "tests/support/raw_client.h"
#include "tests/support/support.h"

#define ROOM (2 * MIB)
#define DEADLINE_MS 2000

static struct daemon *daemons[3];
static const int one_daemon = 1, three_daemons = 3;

#define CASES_PLACED(function) CASE_IN(function, one_daemon), CASE_IN(function, three_daemons)

static struct ranks *ranks_on(const void *daemon_count, int count)
{
    return ranks_new(count, daemons, *(const int *)daemon_count, ROOM, NULL);
}

static void expect_named(int status, const char *text, int error, int culprit)
{
    if (status != -error || !strstr(text, scoped_text("rank %d", culprit)))
        fail_because("expected errno %d and rank %d, not %d: %s", error, culprit, -status, text);
}

/* A rank that has heard of the fault already is refused at its call. */
static void start_sum(struct ranks *ranks, int rank, size_t count, unsigned type, unsigned operation,
                      const struct gpurdma_copy_opts *opts)
{
    struct rank *each = &ranks->each[rank];
    void *buffer = rank_buffer(ranks, rank, HELD_SHARED, true)->address;
    each->completion.status =
        gpurdma_allreduce(each->group, buffer, buffer, count, type, operation, opts, &each->request);
    each->completion.cause = scoped_text("%s", gpurdma_last_error());
}

static void expect_all_name(struct ranks *ranks, int error, int culprit)
{
    ranks_await(ranks);
    for (struct rank *rank = ranks->each; rank < ranks->each + ranks->count; rank++) {
        if (!rank->group)
            continue;
        expect_named(rank->completion.status, rank->completion.cause, error, culprit);
        must_fail(error, gpurdma_barrier(rank->group, NULL, NULL));
        require(group_info(rank->group).status == -error);
    }
}

static void close_clients(struct ranks *ranks)
{
    for (int rank = 0; rank < ranks->count; rank++)
        client_close(ranks->each[rank].client);
}

static void disagreement_names_the_rank(const void *daemon_count)
{
    static const struct {
        size_t count, odd_count;
        unsigned odd_type, odd_operation;
    } oddities[] = {{2, 3, GPURDMA_FP32, GPURDMA_SUM},
                    {2, 200000, GPURDMA_FP32, GPURDMA_SUM},
                    {200000, 200000, GPURDMA_INT32, GPURDMA_SUM},
                    {2, 2, GPURDMA_FP32, GPURDMA_MAX}};
    for (int i = 0; i < (int)ARRAY_SIZE(oddities); i++) {
        struct ranks *ranks = ranks_on(daemon_count, 4);
        for (int rank = 0; rank < ranks->count; rank++)
            start_sum(ranks, rank, rank == i ? oddities[i].odd_count : oddities[i].count,
                      rank == i ? oddities[i].odd_type : GPURDMA_FP32,
                      rank == i ? oddities[i].odd_operation : GPURDMA_SUM, NULL);
        expect_all_name(ranks, EINVAL, i);
        require(daemon_count != &one_daemon || group_info(ranks->each[0].group).culprit == i);
        close_clients(ranks);
    }
}

static void even_a_root_hears_of_another_collective(const void *daemon_count)
{
    struct ranks *ranks = ranks_on(daemon_count, 3);
    int values[3] = {0};
    for (int rank = 0; rank < 2; rank++)
        must(gpurdma_broadcast(ranks->each[rank].group, &values[rank], &values[rank], 1, GPURDMA_INT32, 0,
                               NULL, &ranks->each[rank].request));
    must(gpurdma_barrier(ranks->each[2].group, NULL, &ranks->each[2].request));
    expect_all_name(ranks, EINVAL, 2);
    require(strstr(ranks->each[0].completion.cause, "barrier") &&
            strstr(ranks->each[0].completion.cause, "broadcast"));
}

static void blocks_of_different_sizes_fail_all_ranks(const void *daemon_count)
{
    struct ranks *ranks = ranks_on(daemon_count, 3);
    for (int rank = 0; rank < 3; rank++) {
        size_t expected[] = {4, 4, 4}, sent[] = {4, rank == 2 ? 0 : 4, 4};
        must(gpurdma_alltoallv(ranks->each[rank].group, rank_buffer(ranks, rank, HELD_SHARED, true)->address,
                               expected, NULL, rank_buffer(ranks, rank, HELD_SHARED, false)->address, sent,
                               NULL, GPURDMA_INT8, NULL, &ranks->each[rank].request));
    }
    expect_all_name(ranks, EINVAL, 2);
}

struct claim {
    int rank, size;
};

static void expect_join_fails(const struct claim *claims, int count, uint64_t timeout_ms, int error,
                              int culprit)
{
    struct joiner joiners[RANKS_MAX];
    for (int i = 0; i < count; i++)
        joiners[i] = (struct joiner){client_open(daemons[claims[i].rank % 2]),
                                     scoped_text("%s/bad", daemons[0]->address), claims[i].rank,
                                     claims[i].size, .opts.join_timeout_ms = timeout_ms};
    uint64_t began = clock_now();
    join_all(joiners, count);
    require(ms_since(began) < DEADLINE_MS + SLACK_MS);
    for (int i = 0; i < count; i++)
        expect_named(joiners[i].status, joiners[i].error, error, culprit);
}

static void a_rank_claimed_twice_is_named(void)
{
    expect_join_fails((struct claim[]){{0, 3}, {1, 3}, {1, 3}}, 3, 0, EEXIST, 1);
    expect_join_fails((struct claim[]){{0, 3}, {0, 3}, {2, 3}}, 3, 0, EEXIST, 0);
}

static void a_rank_with_another_size_is_named(void)
{
    expect_join_fails((struct claim[]){{0, 3}, {1, 3}, {2, 4}}, 3, 0, EINVAL, 2);
}

static void a_rank_that_never_joins_is_named(void)
{
    expect_join_fails((struct claim[]){{0, 4}, {1, 4}, {3, 4}}, 3, DEADLINE_MS, ETIMEDOUT, 2);
    expect_join_fails((struct claim[]){{1, 3}, {2, 3}}, 2, A_WHILE_MS, ETIMEDOUT, 0);
}

struct connector {
    gpurdma_group *group;
    struct gpurdma_address root;
    int status;
    pthread_t thread;
};

static void *connect_rank(void *argument)
{
    struct connector *connector = argument;
    connector->status = gpurdma_group_connect(connector->group, &connector->root);
    return NULL;
}

static void start_connecting(struct connector *connector, gpurdma_group *group, gpurdma_group *root)
{
    connector->group = group;
    must(gpurdma_group_address(root, &connector->root));
    must(-pthread_create(&connector->thread, NULL, connect_rank, connector));
}

static int connected(struct connector *connector)
{
    pthread_join(connector->thread, NULL);
    return connector->status;
}

/* Ranks of another group on the same clients, in reverse order, joined by rank 0's address. */
static struct ranks *second_group(const struct ranks *first)
{
    struct ranks *ranks = scoped_alloc(sizeof(*ranks));
    struct connector connectors[RANKS_MAX];
    *ranks = (struct ranks){.count = first->count, .room = ROOM};
    for (int rank = 0; rank < ranks->count; rank++) {
        struct rank *each = &ranks->each[rank];
        each->client = first->each[first->count - 1 - rank].client;
        must(gpurdma_group_open(each->client, rank, ranks->count, NULL, &each->group));
        must_fail(EINVAL, gpurdma_barrier(each->group, NULL, NULL));
        start_connecting(&connectors[rank], each->group, ranks->each[0].group);
    }
    for (int rank = 0; rank < ranks->count; rank++)
        must(connected(&connectors[rank]));
    return ranks;
}

static void groups_of_one_client_are_independent(const void *daemon_count)
{
    struct ranks *first = ranks_on(daemon_count, 3), *second = second_group(first);
    start_sum(first, 0, 5, GPURDMA_FP32, GPURDMA_SUM, NULL);
    trial_run(second, (struct trial){.count = 50000});
    gpurdma_group_abort(first->each[1].group);
    trial_run(second, (struct trial){TRY_ALLGATHER, .count = 5});

    gpurdma_group *late;
    struct connector connector;
    must(gpurdma_group_open(first->each[0].client, 1, 3, NULL, &late));
    start_connecting(&connector, late, second->each[0].group);
    require(connected(&connector) == -EEXIST);
    trial_run(second, (struct trial){.count = 5});
}

static void an_abort_ends_a_connect(void)
{
    gpurdma_group *group;
    struct connector connector;
    must(gpurdma_group_open(client_open(daemons[0]), 0, 2, NULL, &group));
    start_connecting(&connector, group, group);
    sleep_ms(20);
    gpurdma_group_abort(group);
    require(connected(&connector) == -ECANCELED);
}

static void ranks_send_by_number(const void *daemon_count)
{
    struct ranks *ranks = ranks_on(daemon_count, 3);
    struct rank *to = &ranks->each[0], *from = &ranks->each[2];
    char text[8] = "";
    must(gpurdma_group_send(from->group, 0, 7, "hello", 6, NULL, &from->request));
    gpurdma_request sent = from->request;
    trial_run(ranks, (struct trial){.count = 5});
    must(result_of(from->client, sent));
    must(gpurdma_group_recv(to->group, GPURDMA_ANY_RANK, 0, 0, text, sizeof(text), NULL, &to->request));
    ranks_await(ranks);
    require(to->completion.status == 0 && to->completion.peer == 2 && to->completion.tag == 7);
    assert_string_equal(text, "hello");

    must(gpurdma_group_recv(to->group, 1, 0, 0, text, sizeof(text), OPTS(.timeout_ms = 1), &to->request));
    must_fail(ETIMEDOUT, result_of(to->client, to->request));
    must(gpurdma_group_recv(to->group, 1, 0, 0, text, sizeof(text), NULL, &to->request));
    gpurdma_group_abort(from->group);
    ranks_await(ranks);
    expect_named(to->completion.status, to->completion.cause, ECANCELED, 2);
}

struct outsider {
    char socket[256], name[320];
};

enum { OUTSIDER = 2, WITH_OUTSIDER = 5 };

static void join_and_idle(struct child *parent, const void *argument)
{
    const struct outsider *outsider = argument;
    gpurdma_group *group;
    must(gpurdma_group_join(client_open_socket(outsider->socket), outsider->name, OUTSIDER, WITH_OUTSIDER,
                            NULL, &group));
    child_tell(parent, 0);
    child_hear(parent);
}

/* Five ranks, of which rank 2 is another process. */
static struct ranks *ranks_with_outsider(const void *argument, struct child **child)
{
    int daemon_count = *(const int *)argument;
    struct outsider outsider;
    snprintf(outsider.socket, sizeof(outsider.socket), "%s", daemons[OUTSIDER % daemon_count]->socket);
    snprintf(outsider.name, sizeof(outsider.name), "%s/ranks", daemons[0]->address);
    *child = child_start(join_and_idle, &outsider, sizeof(outsider), NULL);
    struct joiner joiners[WITH_OUTSIDER - 1];
    for (int i = 0; i < WITH_OUTSIDER - 1; i++) {
        int rank = i + (i >= OUTSIDER);
        joiners[i] = (struct joiner){client_open(daemons[rank % daemon_count]), outsider.name, rank,
                                     .size = WITH_OUTSIDER};
    }
    join_all(joiners, WITH_OUTSIDER - 1);
    struct ranks *ranks = scoped_alloc(sizeof(*ranks));
    *ranks = (struct ranks){.count = WITH_OUTSIDER, .room = ROOM};
    for (int i = 0; i < WITH_OUTSIDER - 1; i++) {
        must(joiners[i].status);
        ranks->each[joiners[i].rank] = (struct rank){.client = joiners[i].client, .group = joiners[i].group};
    }
    child_hear(*child);
    return ranks;
}

static void start_sums(struct ranks *ranks, size_t count, const struct gpurdma_copy_opts *opts)
{
    for (int rank = 0; rank < ranks->count; rank++)
        if (ranks->each[rank].group)
            start_sum(ranks, rank, count, GPURDMA_FP32, GPURDMA_SUM, opts);
}

static void a_dead_rank_is_named(const void *daemon_count)
{
    struct child *child;
    struct ranks *ranks = ranks_with_outsider(daemon_count, &child);
    start_sums(ranks, 300000, NULL);
    process_kill(child->process);
    expect_all_name(ranks, EOWNERDEAD, OUTSIDER);
    require(group_info(ranks->each[4].group).culprit == OUTSIDER);
}

static void a_frozen_rank_is_named_by_the_deadline(const void *daemon_count)
{
    struct child *child;
    struct ranks *ranks = ranks_with_outsider(daemon_count, &child);
    freeze(child->pid);
    uint64_t began = clock_now();
    start_sums(ranks, 2, OPTS(.timeout_ms = DEADLINE_MS));
    expect_all_name(ranks, ETIMEDOUT, OUTSIDER);
    require(ms_since(began) >= DEADLINE_MS && ms_since(began) < DEADLINE_MS + SLACK_MS);
    require(strstr(ranks->each[4].completion.cause, "does not answer"));
    process_kill(child->process);
}

static void a_rank_that_does_not_call_is_named(void)
{
    struct ranks *ranks = ranks_new(3, daemons, 2, ROOM, GROUP_OPTS(.timeout_ms = DEADLINE_MS));
    ranks->each[1].group = NULL;
    start_sums(ranks, 2, NULL);
    expect_all_name(ranks, ETIMEDOUT, 1);
    require(strstr(ranks->each[2].completion.cause, "has not called"));
}

static void an_abort_needs_no_other_rank(const void *daemon_count)
{
    struct child *child;
    struct ranks *ranks = ranks_with_outsider(daemon_count, &child);
    freeze(child->pid);
    start_sums(ranks, 300000, NULL);
    gpurdma_group_abort(ranks->each[3].group);
    expect_all_name(ranks, ECANCELED, 3);
    struct joiner joiners[2];
    for (int rank = 0; rank < 2; rank++) {
        gpurdma_group_close(ranks->each[rank].group);
        joiners[rank] = (struct joiner){ranks->each[rank].client,
                                        scoped_text("%s/ranks", daemons[0]->address), rank, .size = 2};
    }
    join_all(joiners, 2);
    ranks->count = 2;
    for (int rank = 0; rank < 2; rank++) {
        must(joiners[rank].status);
        ranks->each[rank].group = joiners[rank].group;
    }
    trial_run(ranks, (struct trial){.count = 300000});
    process_kill(child->process);
}

static void a_cancelled_collective_breaks_the_group(void)
{
    struct ranks *ranks = ranks_new(3, daemons, 2, ROOM, NULL);
    ranks->each[2].group = NULL;
    start_sums(ranks, 2, NULL);
    must(gpurdma_cancel(ranks->each[1].client, ranks->each[1].request));
    expect_all_name(ranks, ECANCELED, 1);
}

static void a_rank_may_leave_once_it_has_finished(const void *daemon_count)
{
    struct ranks *ranks = ranks_on(daemon_count, 4);
    start_sums(ranks, 300000, NULL);
    must(result_of(ranks->each[1].client, ranks->each[1].request));
    gpurdma_group_close(ranks->each[1].group);
    ranks->each[1] = (struct rank){0};
    ranks_await(ranks);
    for (int rank = 0; rank < ranks->count; rank++)
        must(ranks->each[rank].completion.status);
    start_sums(ranks, 2, NULL);
    expect_all_name(ranks, EOWNERDEAD, 1);
}

static void groups_go_on_across_a_restart(void)
{
    struct daemon *own[] = {daemon_start(NULL), daemon_start(NULL)};
    struct ranks *ranks = ranks_new(3, own, 2, ROOM, NULL);
    for (size_t i = 0; i < ARRAY_SIZE(own); i++) {
        trial_run(ranks, (struct trial){.count = 300000});
        for (int rank = 0; rank < ranks->count; rank++) {
            float *values = (float *)rank_buffer(ranks, rank, HELD_SHARED, true)->address;
            for (size_t j = 0; j < ROOM / sizeof(float); j++)
                values[j] = 1;
        }
        for (int round = 0; round < 8; round++)
            for (struct rank *rank = ranks->each; rank < ranks->each + ranks->count; rank++)
                must(gpurdma_allreduce(rank->group, rank->buffers[HELD_SHARED][true]->address,
                                       rank->buffers[HELD_SHARED][true]->address, ROOM / sizeof(float),
                                       GPURDMA_FP32, GPURDMA_SUM, NULL, round == 7 ? &rank->request : NULL));
        daemon_restart(own[i]);
        ranks_await(ranks);
        for (struct rank *rank = ranks->each; rank < ranks->each + ranks->count; rank++) {
            assert_string_equal(rank->completion.cause, "");
            for (size_t j = 0; j < ROOM / sizeof(float); j++)
                require(((float *)rank->buffers[HELD_SHARED][true]->address)[j] == 6561);
        }
    }
}

static void an_idle_group_outlives_a_crash(void)
{
    struct daemon *own[] = {daemon_start(NULL)};
    struct ranks *ranks = ranks_new(2, own, 1, ROOM, NULL);
    trial_run(ranks, (struct trial){.count = 300000});
    daemon_kill(own[0]);
    trial_run(ranks, (struct trial){.count = 300000});
    daemon_start_again(own[0]);
    trial_run(ranks, (struct trial){.count = 300000, .holding = HELD_MALLOC});
}

static void a_crash_under_a_collective_breaks_the_group(void)
{
    struct daemon *own[] = {daemon_start(NULL), daemon_start(NULL)};
    struct ranks *ranks = ranks_new(2, own, 2, ROOM, NULL);
    start_sum(ranks, 1, 300000, GPURDMA_FP32, GPURDMA_SUM, NULL);
    expect_running(ranks->each[1].client, ranks->each[1].request);
    daemon_kill(own[1]);
    ranks_await(ranks);
    expect_named(ranks->each[1].completion.status, ranks->each[1].completion.cause, ECONNRESET, 1);
    daemon_start_again(own[1]);
    start_sum(ranks, 0, 300000, GPURDMA_FP32, GPURDMA_SUM, NULL);
    ranks_await(ranks);
    require(group_info(ranks->each[0].group).culprit == 1);
    trial_run(second_group(ranks), (struct trial){.count = 300000});
}

static int call_with_secret(struct raw_client *raw, bool fetch, uint64_t number, const int *fds, size_t count)
{
    uint64_t secret[2] = {number};
    Ctl__Deposit body = CTL__DEPOSIT__INIT;
    body.secret = (ProtobufCBinaryData){sizeof(secret), (uint8_t *)secret};
    Ctl__Call call = CTL__CALL__INIT;
    call.body_case = fetch ? CTL__CALL__BODY_FETCH : CTL__CALL__BODY_DEPOSIT;
    call.deposit = &body;
    return raw_call(raw, &call, fds, count)->status;
}

static void deposits_are_checked_and_capped(void)
{
    struct daemon *daemon = daemon_start(NULL);
    struct raw_client *owner = raw_open(daemon), *other = raw_open(daemon);
    int fds[65], memory = (int)must_sys(memfd_create("deposited", MFD_CLOEXEC));
    for (size_t i = 0; i < ARRAY_SIZE(fds); i++)
        fds[i] = memory;
    require(call_with_secret(owner, false, 1, &owner->socket, 1) == -EINVAL);
    require(call_with_secret(owner, false, 1, fds, 65) == -EDQUOT);
    require(call_with_secret(other, true, 1, NULL, 0) == -ENOENT);
    uint64_t made = 0;
    while (call_with_secret(owner, false, made + 1, fds, 64) == 0)
        require(++made <= 16);
    require(call_with_secret(other, false, 1, fds, 1) == -EEXIST);
    require(call_with_secret(other, false, 1, NULL, 0) == 0);
    require(made > 0);
    wait_until(descriptors_named(daemon->pid, "/memfd:deposited") == 64 * made);
    require(call_with_secret(owner, false, 1, NULL, 0) == 0);
    require(call_with_secret(other, true, 1, NULL, 0) == -ENOENT);
    wait_until(descriptors_named(daemon->pid, "/memfd:deposited") == 64 * (made - 1));
    cleanup_now(owner);
    wait_until(descriptors_named(daemon->pid, "/memfd:deposited") == 0);
    close(memory);
}

static void tenants_exchange_messages_instead(void)
{
    const char *socket = scratch_path("other.sock");
    const char *config = scratch_file("gpurdmad.conf", scoped_text("[tenant other]\nsocket = %s\n", socket));
    struct daemon *daemon = daemon_start(&(struct daemon_options){.arguments = WORDS("--config", config)});
    struct ranks clients = {.count = 3,
                            .each = {{.client = client_open(daemon)},
                                     {.client = client_open_socket(socket)},
                                     {.client = client_open(daemon)}}};
    struct ranks *ranks = second_group(&clients);
    struct gpurdma_group_info info = group_info(ranks->each[1].group);
    require(info.nodes == 2 && info.local_ranks == 1 && strstr(info.why, "tenant"));
    trial_run(ranks, (struct trial){.count = 300000});
}

int main(int argc, char **argv)
{
    for (size_t i = 0; i < ARRAY_SIZE(daemons); i++)
        daemons[i] = daemon_start(NULL);
    const struct test_case cases[] = {
        CASES_PLACED(disagreement_names_the_rank),
        CASES_PLACED(even_a_root_hears_of_another_collective),
        CASES_PLACED(blocks_of_different_sizes_fail_all_ranks),
        CASE(a_rank_claimed_twice_is_named),
        CASE(a_rank_with_another_size_is_named),
        CASE(a_rank_that_never_joins_is_named),
        CASES_PLACED(groups_of_one_client_are_independent),
        CASE(an_abort_ends_a_connect),
        CASES_PLACED(ranks_send_by_number),
        CASES_PLACED(a_dead_rank_is_named),
        CASES_PLACED(a_frozen_rank_is_named_by_the_deadline),
        CASE(a_rank_that_does_not_call_is_named),
        CASES_PLACED(an_abort_needs_no_other_rank),
        CASE(a_cancelled_collective_breaks_the_group),
        CASES_PLACED(a_rank_may_leave_once_it_has_finished),
        CASE(groups_go_on_across_a_restart),
        CASE(an_idle_group_outlives_a_crash),
        CASE(a_crash_under_a_collective_breaks_the_group),
        CASE(deposits_are_checked_and_capped),
        CASE(tenants_exchange_messages_instead),
    };
    return run_cases(cases, ARRAY_SIZE(cases), argc, argv);
}
