#include "daemon/peers/dial.h"

#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "daemon/peers/alarm.h"
#include "daemon/peers/knock.h"
#include "daemon/peers/peers.h"
#include "proto/text.h"

#define HEAD_START_MAX (100 * MILLISECOND) /* of one address over the next */

/* A worker cannot be interrupted, so this can outlive its dial. */
struct lookup {
    struct work work;
    struct dial *dial; /* NULL once that is gone */
    struct address address;
    struct endpoints endpoints;
    int error;
};

struct candidate {
    struct knock knock;
    struct dial *dial;
};

struct dial {
    struct node *node;
    const struct dial_handler *handler;
    void *owner;
    char address[ADDRESS_MAX];
    struct event *alarm; /* begins the dial, and then tries the next address */
    struct lookup *lookup;

    struct endpoints endpoints;
    struct candidate candidates[ENDPOINTS_MAX];
    unsigned tried, failed;
    bool begun;
    struct failure failure; /* the most telling so far */
    bool definite;

    union endpoint chosen;
    struct line *line;
    bool greeted;
};

void set_unreachable(struct failure *failure, const char *address, const char *what, const char *remedy)
{
    failure_set(failure, CAUSE_UNREACHABLE, "cannot reach the daemon at %s: %s; %s", address, what, remedy);
}

static void stop_knocking(struct dial *dial)
{
    event_del(dial->alarm);
    if (dial->lookup)
        dial->lookup->dial = NULL;
    dial->lookup = NULL;
    for (unsigned i = 0; i < dial->tried; i++)
        knock_cancel(&dial->candidates[i].knock);
}

void dial_cancel(struct dial *dial)
{
    if (!dial)
        return;
    stop_knocking(dial);
    event_free(dial->alarm);
    line_close(dial->line);
    free(dial);
}

bool dial_has_greeted(const struct dial *dial)
{
    return dial && dial->greeted;
}

static void give_up_locked(struct dial *dial)
{
    dial->handler->failed(dial->owner, &dial->failure, dial->definite);
    dial_cancel(dial);
}

/* From here on, functions run without the lock unless they take it. */
static void give_up(struct dial *dial)
{
    struct node *node = dial->node;
    node_lock(node);
    give_up_locked(dial);
    node_unlock(node);
}

static void give_up_unreachable(struct dial *dial, const char *what, bool definite)
{
    set_unreachable(&dial->failure, dial->address, what, CHECK_THE_PEER);
    dial->definite = definite;
    give_up(dial);
}

static void give_up_on_version(struct dial *dial, unsigned oldest, unsigned newest)
{
    failure_set(
        &dial->failure, CAUSE_VERSION,
        "the daemon at %s speaks protocol versions %u to %u, and this node's speaks %u to %u; upgrade "
        "the older",
        dial->address, oldest, newest, WIRE_VERSION_OLDEST, WIRE_VERSION);
    dial->definite = true;
    give_up(dial);
}

static void on_secured(void *owner)
{
    struct dial *dial = owner;
    Peer__Hello hello;
    node_lock(dial->node);
    hello_init(dial->node, &hello);
    if (dial->handler->greet)
        dial->handler->greet(dial->owner, &hello);
    node_unlock(dial->node);
    dial->greeted = true;
    if (hello_send(dial->line, &hello) < 0)
        give_up_unreachable(dial, strerror(ENOMEM), false);
}

static void on_received(void *owner, const Peer__Message *message)
{
    struct dial *dial = owner;
    const Peer__Hello *hello = hello_of(message);
    if (!hello) {
        give_up_unreachable(dial, "its greeting is malformed", true);
        return;
    }
    if (!common_version(hello->oldest_version, hello->newest_version)) {
        give_up_on_version(dial, hello->oldest_version, hello->newest_version);
        return;
    }
    struct node *node = dial->node;
    node_lock(node);
    dial->handler->answered(dial->owner, dial->line, hello, &dial->chosen);
    dial->line = NULL;
    dial_cancel(dial);
    node_unlock(node);
}

static void on_broken(void *owner, enum cause cause, const char *why)
{
    struct dial *dial = owner;
    if (cause != CAUSE_WRONG_KEY) {
        give_up_unreachable(dial, why, false);
        return;
    }
    failure_set(&dial->failure, cause,
                "the daemon at %s has another cluster key; give both daemons the same --key-file",
                dial->address);
    dial->definite = true;
    give_up(dial);
}

static void secure(struct dial *dial, int fd)
{
    static const struct line_handler handler = {on_secured, on_received, on_broken};
    dial->line = line_open(dial->node->events, &dial->node->peers->keys, fd, true, &handler, dial);
    if (!dial->line)
        give_up_unreachable(dial, strerror(ENOMEM), false);
}

static void candidate_failed(struct dial *dial, int error)
{
    const char *what = error == EPROTO       ? "what listens there is not a gpurdmad"
                       : error == ECONNRESET ? "the connection was closed without an answer"
                                             : strerror(error);
    bool ours = error == EMFILE || error == ENFILE;
    if (!dial->definite) {
        set_unreachable(&dial->failure, dial->address, what,
                        ours ? "raise this node's LimitNOFILE= (ulimit -n)" : CHECK_THE_PEER);
        dial->definite = error == ECONNREFUSED || error == EPROTO;
    }
    if (++dial->failed == dial->endpoints.count && !dial->lookup)
        give_up(dial);
    else if (dial->tried < dial->endpoints.count)
        alarm_set(dial->alarm, 0);
}

static void on_knocked(struct knock *knock, int fd)
{
    struct candidate *candidate = container_of(knock, struct candidate, knock);
    struct dial *dial = candidate->dial;
    const struct preamble *answer = &knock->answer.preamble;
    if (fd < 0) {
        bool foreign =
            memcmp(answer->magic, PREAMBLE_MAGIC, MIN(knock->received, sizeof(answer->magic))) != 0;
        candidate_failed(dial, foreign ? EPROTO : -fd);
    } else if (!preamble_has_magic(answer)) {
        close(fd);
        candidate_failed(dial, EPROTO);
    } else if (!common_version(answer->oldest_version, answer->newest_version)) {
        close(fd);
        give_up_on_version(dial, answer->oldest_version, answer->newest_version);
    } else {
        stop_knocking(dial);
        dial->chosen = dial->endpoints.at[candidate - dial->candidates];
        secure(dial, fd);
    }
}

/* Earlier addresses stay in the race, and the first to answer wins. */
static void try_next_address(struct dial *dial)
{
    unsigned index = dial->tried++;
    struct candidate *candidate = &dial->candidates[index];
    candidate->dial = dial;
    candidate->knock.done = on_knocked;
    candidate->knock.opening.preamble = preamble_make(PURPOSE_CONTROL);
    int status = knock_start(&candidate->knock, dial->node->events, &dial->endpoints.at[index]);
    if (status < 0)
        candidate_failed(dial, -status);
    else if (dial->tried < dial->endpoints.count)
        alarm_set(dial->alarm,
                  MIN(HEAD_START_MAX, dial->node->options.peer_timeout / 2 / dial->endpoints.count));
}

static void add_endpoints(struct endpoints *endpoints, const struct endpoints *more)
{
    for (unsigned i = 0; i < more->count && endpoints->count < ENDPOINTS_MAX; i++)
        endpoints->at[endpoints->count++] = more->at[i];
}

void dial_add_others(struct dial *dial, const struct endpoints *others)
{
    add_endpoints(&dial->endpoints, others);
}

static void look_up(struct work *work)
{
    struct lookup *lookup = container_of(work, struct lookup, work);
    lookup->error = address_resolve(&lookup->address, false, &lookup->endpoints);
}

/* With the lock. */
static void looked_up(struct work *work)
{
    struct lookup *lookup = container_of(work, struct lookup, work);
    struct dial *dial = lookup->dial;
    if (dial)
        dial->lookup = NULL;
    if (dial && lookup->error && dial->failed == dial->endpoints.count) {
        char what[128];
        snprintf(what, sizeof(what), "its name was not found (%s)", gai_strerror(lookup->error));
        set_unreachable(&dial->failure, dial->address, what,
                        "make the name resolve on this node, or give that daemon another --advertise");
        dial->definite = !dial->failed && lookup->error != EAI_AGAIN && lookup->error != EAI_SYSTEM;
        give_up_locked(dial);
    } else if (dial && !lookup->error) {
        add_endpoints(&dial->endpoints, &lookup->endpoints);
        alarm_set(dial->alarm, 0);
    }
    free(lookup);
}

static void start_lookup(struct dial *dial, const struct address *address)
{
    dial->lookup = malloc(sizeof(*dial->lookup));
    if (!dial->lookup) {
        give_up_unreachable(dial, strerror(ENOMEM), false);
        return;
    }
    *dial->lookup = (struct lookup){.dial = dial, .address = *address};
    node_lock(dial->node);
    work_start(dial->node, &dial->lookup->work, look_up, looked_up);
    node_unlock(dial->node);
    if (dial->endpoints.count) /* the name server may be behind the interface that has died */
        try_next_address(dial);
}

static void begin(struct dial *dial)
{
    struct address address;
    struct endpoints named;
    dial->begun = true;
    if (address_parse(dial->address, &address) < 0 || address.port == 0 || address_is_wildcard(&address)) {
        failure_set(&dial->failure, CAUSE_INVALID,
                    "'%s' is not a daemon's address; write HOST:PORT, such as node1:7471 or [::1]:7471",
                    dial->address);
        dial->definite = true;
        give_up(dial);
    } else if (address_resolve(&address, true, &named) == 0) {
        add_endpoints(&named, &dial->endpoints);
        dial->endpoints = named;
        try_next_address(dial);
    } else {
        start_lookup(dial, &address);
    }
}

static void on_alarm(int fd, short what, void *context)
{
    (void)fd, (void)what;
    struct dial *dial = context;
    if (!dial->begun)
        begin(dial);
    else
        try_next_address(dial);
}

struct dial *dial_start(struct node *node, const char *address, const struct dial_handler *handler,
                        void *owner)
{
    struct dial *dial = malloc(sizeof(*dial));
    if (!dial)
        return NULL;
    *dial = (struct dial){.node = node, .handler = handler, .owner = owner};
    dial->alarm = evtimer_new(node->events, on_alarm, dial);
    if (!dial->alarm) {
        free(dial);
        return NULL;
    }
    text_clean(dial->address, sizeof(dial->address), address);
    alarm_set(dial->alarm, 0);
    return dial;
}
