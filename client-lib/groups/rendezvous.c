#include "client-lib/groups/rendezvous.h"

#include <stdio.h>

#include "client-lib/groups/faults.h"

/* How long rank 0 stays after a fault, to tell the ranks that come late. */
#define LINGER_TIME (2 * SECOND)
/* Rank 0 gives up this much before any other rank would, to tell them who is missing. */
#define MARGIN_MAX SECOND
#define MISSING_NAMED_MAX 8

/* One message, which is waited for. */
struct exchange {
    struct sequel sequel;
    gpurdma_group *group;
    bool sends, heeds_fault, ended;
    bool confirmed; /* a send that waits for its delivery, and so reports a failure on the way */
    gpurdma_peer peer;
    unsigned topic;
    void *buffer;
    size_t bytes;
    struct gpurdma_completion completion;
};

static void exchange_ended(struct sequel *sequel, const struct gpurdma_completion *completion)
{
    struct exchange *exchange = container_of(sequel, struct exchange, sequel);
    exchange->completion = *completion;
    exchange->ended = true;
    progress_announce(exchange->group->progress);
}

static bool is_over(void *argument)
{
    const struct exchange *exchange = argument;
    return exchange->ended || (exchange->heeds_fault && exchange->group->fault.cause);
}

static int ms_until(uint64_t deadline)
{
    uint64_t now = clock_now();
    return deadline > now ? (int)MIN(howmany(deadline - now, MILLISECOND), INT32_MAX) : 0;
}

/* Returns the message's status, with the last error set; -ETIMEDOUT also if the group is aborted. */
static int carry_out(gpurdma_group *group, struct exchange *exchange, uint64_t deadline)
{
    exchange->sequel.done = exchange_ended;
    exchange->group = group;
    exchange->heeds_fault = true;
    gpurdma_request request;
    progress_lock(group->progress);
    struct gpurdma_copy_opts opts = progress_opts(group->progress, &exchange->sequel);
    opts.topic = exchange->topic;
    opts.flags |= exchange->sends && !exchange->confirmed ? GPURDMA_BUFFERED : 0;
    int status = exchange->sends ? gpurdma_send(group->endpoint, exchange->peer, 0, exchange->buffer,
                                                exchange->bytes, &opts, &request)
                                 : gpurdma_recv(group->endpoint, exchange->peer, 0, 0, exchange->buffer,
                                                exchange->bytes, &opts, &request);
    progress_unlock(group->progress);
    if (status < 0)
        return status;
    progress_await(group->progress, ms_until(deadline), is_over, exchange);
    progress_lock(group->progress);
    exchange->heeds_fault = false;
    if (!exchange->ended)
        gpurdma_cancel(group->client, request);
    progress_unlock(group->progress);
    progress_await(group->progress, -1, is_over, exchange);
    status = exchange->completion.status;
    error_point(exchange->completion.cause);
    return status == -ECANCELED ? -ETIMEDOUT : status;
}

static bool rendezvous_fail(struct rendezvous *rendezvous, const struct fault *fault)
{
    progress_lock(rendezvous->group->progress);
    group_adopt_fault(rendezvous->group, fault);
    progress_unlock(rendezvous->group->progress);
    return false;
}

static enum cause cause_with(int status)
{
    for (enum cause cause = CAUSE_INVALID; cause < CAUSE_COUNT; cause++)
        if (cause_status(cause) == status)
            return cause;
    return CAUSE_NIC_FAILED;
}

bool rendezvous_fail_here(struct rendezvous *rendezvous, int status)
{
    struct fault fault;
    int rank = rendezvous->group->rank;
    fault_set(&fault, cause_with(status), rank, "rank %d could not join: %s", rank, gpurdma_last_error());
    return rendezvous_fail(rendezvous, &fault);
}

static bool lose(struct rendezvous *rendezvous, int rank, int status)
{
    struct fault fault;
    if (status == -ETIMEDOUT)
        fault_set(&fault, CAUSE_DEADLINE, rank,
                  "rank %d did not answer in time while the group formed; see whether it runs", rank);
    else if (status == -EOWNERDEAD || status == -EHOSTUNREACH || status == -ECONNRESET)
        describe_loss(rendezvous->group, rank, status, gpurdma_last_error(), &fault);
    else
        return rendezvous_fail_here(rendezvous, status);
    return rendezvous_fail(rendezvous, &fault);
}

static bool exchange_with(struct rendezvous *rendezvous, int rank, struct exchange exchange)
{
    gpurdma_group *group = rendezvous->group;
    exchange.peer = rank == 0 ? rendezvous->root : group->members[rank].peer;
    int status = carry_out(group, &exchange, rendezvous->deadline);
    if (status == 0 && !exchange.sends && exchange.completion.bytes != exchange.bytes)
        status = fail_cause(CAUSE_VERSION);
    return status == 0 || lose(rendezvous, rank, status);
}

static bool send_to(struct rendezvous *rendezvous, int rank, unsigned topic, const void *buffer, size_t bytes)
{
    return exchange_with(
        rendezvous, rank,
        (struct exchange){.sends = true, .topic = topic, .buffer = (void *)buffer, .bytes = bytes});
}

static bool receive_from(struct rendezvous *rendezvous, int rank, unsigned topic, void *buffer, size_t bytes)
{
    return exchange_with(rendezvous, rank,
                         (struct exchange){.topic = topic, .buffer = buffer, .bytes = bytes});
}

static uint64_t with_margin(uint64_t patience)
{
    return clock_now() + patience - MIN(patience / 4, MARGIN_MAX);
}

static void refuse(gpurdma_group *group, gpurdma_peer peer, const struct fault *fault)
{
    progress_lock(group->progress);
    notice_refuse(group, peer, fault);
    progress_unlock(group->progress);
}

static void refuse_all(gpurdma_group *group, const struct fault *fault)
{
    for (int rank = 1; rank < group->size; rank++)
        if (group->members[rank].peer && !group->members[rank].left) {
            group->members[rank].left = true;
            refuse(group, group->members[rank].peer, fault);
        }
}

void rendezvous_tell_fault(struct rendezvous *rendezvous)
{
    refuse_all(rendezvous->group, &rendezvous->group->fault);
}

static void check_hello(const gpurdma_group *group, const struct notice *hello, struct fault *fault)
{
    int rank = (int)hello->rank;
    if (hello->version != GROUP_VERSION)
        fault_set(fault, CAUSE_VERSION, rank,
                  "rank %d speaks version %u of groups, and rank 0 version %u; upgrade the older library",
                  rank, hello->version, GROUP_VERSION);
    else if (hello->size != (uint32_t)group->size || hello->rank >= hello->size)
        fault_set(fault, CAUSE_RANKS_DISAGREE, rank,
                  "rank %d joins a group of %u ranks, but rank 0 one of %d; give all the same size", rank,
                  hello->size, group->size);
    else if (rank == 0 || group->members[rank].peer)
        fault_claimed_twice(fault, rank);
}

/* Returns whether the rank is a new one. */
static bool take_hello(struct rendezvous *rendezvous, const struct notice *hello, gpurdma_peer peer,
                       struct fault *fault)
{
    gpurdma_group *group = rendezvous->group;
    if (!fault->cause)
        check_hello(group, hello, fault);
    bool fresh = hello->rank > 0 && hello->rank < (uint32_t)group->size && !group->members[hello->rank].peer;
    if (fresh) {
        group->members[hello->rank].peer = peer;
        rendezvous->cards[hello->rank] = hello->card;
    }
    uint64_t patience = fault->cause ? LINGER_TIME : MIN(hello->patience_ms, TIMEOUT_MS_MAX) * MILLISECOND;
    rendezvous->deadline = MIN(rendezvous->deadline, with_margin(patience));
    if (fault->cause && !fresh)
        refuse(group, peer, fault);
    if (fault->cause)
        refuse_all(group, fault);
    return fresh;
}

static void name_the_missing(const gpurdma_group *group, int missing, struct fault *fault)
{
    char names[MISSING_NAMED_MAX * 16] = "";
    int first = -1, named = 0;
    for (int rank = 1, length = 0; rank < group->size && named < MISSING_NAMED_MAX; rank++) {
        if (group->members[rank].peer)
            continue;
        length +=
            snprintf(names + length, sizeof(names) - (size_t)length, "%srank %d", named ? ", " : "", rank);
        first = named++ ? first : rank;
    }
    fault_set(fault, CAUSE_DEADLINE, first,
              "%s%s did not join in time; see whether all %d ranks run and use one name, or allow more time",
              names, missing > named ? " and others" : "", group->size);
}

bool rendezvous_collect(struct rendezvous *rendezvous)
{
    gpurdma_group *group = rendezvous->group;
    struct fault fault = {0};
    rendezvous->cards[0] = rendezvous->card;
    int missing = group->size - 1, status = 0;
    while (missing > 0 && (status == 0 || status == -EMSGSIZE)) {
        struct notice hello = {0};
        struct exchange exchange = {.topic = TOPIC_NOTICE, .buffer = &hello, .bytes = sizeof(hello)};
        status = carry_out(group, &exchange, rendezvous->deadline);
        if ((status == 0 || status == -EMSGSIZE) && hello.kind == NOTICE_HELLO)
            missing -= take_hello(rendezvous, &hello, exchange.completion.peer, &fault);
    }
    if (!fault.cause && missing > 0 && status != -ETIMEDOUT)
        return rendezvous_fail_here(rendezvous, status);
    if (!fault.cause && missing > 0)
        name_the_missing(group, missing, &fault);
    return !fault.cause || rendezvous_fail(rendezvous, &fault);
}

bool rendezvous_hello(struct rendezvous *rendezvous)
{
    struct notice hello = notice_of(rendezvous->group, NOTICE_HELLO);
    hello.patience_ms = (uint64_t)ms_until(rendezvous->deadline);
    hello.card = rendezvous->card;
    return exchange_with(rendezvous, 0,
                         (struct exchange){.sends = true,
                                           .confirmed = true,
                                           .topic = TOPIC_NOTICE,
                                           .buffer = &hello,
                                           .bytes = sizeof(hello)});
}

/* A welcome comes before the table, so that a fault can come instead. */
static bool share_table(struct rendezvous *rendezvous, void *table, size_t entry_bytes)
{
    gpurdma_group *group = rendezvous->group;
    size_t bytes = entry_bytes * (size_t)group->size;
    struct notice notice = notice_of(group, NOTICE_WELCOME);
    if (rendezvous->root) {
        if (!receive_from(rendezvous, 0, TOPIC_NOTICE, &notice, sizeof(notice)))
            return false;
        if (notice.kind != NOTICE_WELCOME)
            return rendezvous_fail(rendezvous, &notice.fault);
        return receive_from(rendezvous, 0, TOPIC_JOIN, table, bytes);
    }
    for (int rank = 1; rank < group->size; rank++)
        if (!send_to(rendezvous, rank, TOPIC_NOTICE, &notice, sizeof(notice)) ||
            !send_to(rendezvous, rank, TOPIC_JOIN, table, bytes))
            return false;
    return true;
}

bool rendezvous_share_cards(struct rendezvous *rendezvous)
{
    return share_table(rendezvous, rendezvous->cards, sizeof(struct card));
}

bool rendezvous_share(struct rendezvous *rendezvous, uint32_t own, uint32_t *values)
{
    gpurdma_group *group = rendezvous->group;
    values[group->rank] = own;
    /* If rank 0 is gone, it may have said why. */
    if (rendezvous->root)
        carry_out(group,
                  &(struct exchange){.sends = true,
                                     .peer = rendezvous->root,
                                     .topic = TOPIC_JOIN,
                                     .buffer = &own,
                                     .bytes = sizeof(own)},
                  rendezvous->deadline);
    for (int rank = 1; rank < group->size && !rendezvous->root; rank++)
        if (!receive_from(rendezvous, rank, TOPIC_JOIN, &values[rank], sizeof(*values)))
            return false;
    return share_table(rendezvous, values, sizeof(*values));
}
