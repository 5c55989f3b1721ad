/* Clients' lookups. One waits in this node's table, on a link, or at a site: an address that is pinged until
 * it tells which node is there. When its time is up it takes a last look, so that "no such name" is always
 * the word of the daemon that would have the name. */
#include <stdio.h>

#include "daemon/control/call.h"
#include "daemon/names/inquirer.h"
#include "daemon/names/table.h"
#include "daemon/peers/dial.h"

#define CLIENT_LOOKUPS_MAX 1024U
#define CLIENT_SITES_MAX 256U
#define PING_DELAY_MIN (10 * MILLISECOND)
#define PING_DELAY_MAX (200 * MILLISECOND)

struct lookup {
    struct client *client;
    uint64_t call_serial, serial;
    struct list in_client;
    struct name_key key;
    char address[ADDRESS_MAX];
    struct timer timer;
    bool last_look;

    struct seeker seeker;
    struct link *link;
    struct name_site *site;
    struct list in_host; /* the link's or the site's */
};

/* It exists while it has lookups or a ping. */
struct name_site {
    char address[ADDRESS_MAX];
    UT_hash_handle hh;
    struct client *sponsor; /* whose lookup made it */
    struct list lookups;
    struct timer timer;
    struct task task;
    uint64_t delay;
    bool pinging;
    struct ping ping;
};

static void site_put(struct name_site *site)
{
    if (site->pinging || !list_empty(&site->lookups))
        return;
    struct node *node = site->sponsor->node;
    timer_clear(node, &site->timer);
    task_cancel(&site->task);
    HASH_DELETE(hh, node->names.sites, site);
    site->sponsor->names.site_count--;
    client_unref(site->sponsor);
    free(site);
}

static void leave_host(struct lookup *lookup)
{
    list_remove(&lookup->in_host);
    if (lookup->site)
        site_put(lookup->site);
    lookup->site = NULL;
    lookup->link = NULL;
}

static void lookup_free(struct lookup *lookup)
{
    struct client *client = lookup->client;
    if (lookup->link) {
        Peer__Withdraw withdraw = PEER__WITHDRAW__INIT;
        withdraw.serial = lookup->serial;
        ledger_send(lookup->link, PEER__MESSAGE__BODY_WITHDRAW, &withdraw.base);
    }
    leave_host(lookup);
    seeker_stop(&lookup->seeker);
    timer_clear(client->node, &lookup->timer);
    list_remove(&lookup->in_client);
    client->names.lookup_count--;
    free(lookup);
}

/* What fails because this daemon stops is not answered, and the library asks the next one. */
static void lookup_fail(struct lookup *lookup, const struct failure *failure)
{
    if (!lookup->client->node->stopping)
        reply_failure(lookup->client, lookup->call_serial, failure);
    lookup_free(lookup);
}

static void lookup_refuse(struct lookup *lookup, enum cause cause)
{
    struct failure failure;
    if (cause == CAUSE_NAME_UNKNOWN)
        failure_set(
            &failure, cause,
            "user %u has not published '%.120s' in the namespace '%s' on %.80s; see 'gpurdmactl names' "
            "there",
            lookup->key.uid, lookup->key.name, lookup->key.name_space,
            *lookup->address ? lookup->address : "this node");
    else
        failure_set(&failure, cause, "%s", cause_text(cause));
    lookup_fail(lookup, &failure);
}

static void lookup_succeed(struct lookup *lookup, const struct name_value *value)
{
    Ctl__Named named = CTL__NAMED__INIT;
    named.kind = value->kind;
    named.value = value->bytes;
    Ctl__Reply reply = CTL__REPLY__INIT;
    reply.named = &named;
    reply_send(lookup->client, lookup->call_serial, &reply);
    lookup_free(lookup);
}

static void on_found(struct seeker *seeker, const struct name_value *value)
{
    struct lookup *lookup = container_of(seeker, struct lookup, seeker);
    if (value)
        lookup_succeed(lookup, value);
    else
        lookup_refuse(lookup, CAUSE_NAME_UNKNOWN);
}

static void seek_here(struct lookup *lookup)
{
    if (!seeker_start(lookup->client->node, &lookup->seeker, &lookup->key, lookup->last_look))
        lookup_refuse(lookup, CAUSE_NO_MEMORY);
}

static void ask_peer(struct lookup *lookup)
{
    Peer__Lookup message = PEER__LOOKUP__INIT;
    key_write(&lookup->key, &message);
    message.serial = lookup->serial;
    message.wait = !lookup->last_look;
    ledger_send(lookup->link, PEER__MESSAGE__BODY_LOOKUP, &message.base);
}

static void seek_on_link(struct lookup *lookup, struct link *link)
{
    lookup->link = link;
    list_append(&link->ledger.names.lookups, &lookup->in_host);
    link_connect(link);
    ask_peer(lookup);
}

static void seek_on_node(struct lookup *lookup, const struct node_id *id)
{
    struct node *node = lookup->client->node;
    if (memcmp(id, &node->id, sizeof(*id)) == 0) {
        seek_here(lookup);
        return;
    }
    struct link *link = link_get(node, id, lookup->address);
    if (!link) {
        lookup_refuse(lookup, link_refusal(node));
        return;
    }
    memcpy(link->ledger.names.alias, lookup->address, sizeof(lookup->address));
    seek_on_link(lookup, link);
}

static bool may_try_again(const struct lookup *lookup, const struct failure *failure)
{
    return !lookup->last_look && cause_status(failure->cause) == cause_status(CAUSE_UNREACHABLE) &&
           failure->cause != CAUSE_NOT_LISTENING;
}

static void after_ping(struct ping *ping)
{
    struct name_site *site = container_of(ping, struct name_site, ping);
    struct node *node = site->sponsor->node;
    list_for_each (struct lookup, lookup, &site->lookups, in_host) {
        if (!ping->failure.cause) {
            leave_host(lookup);
            seek_on_node(lookup, &ping->node);
        } else if (!may_try_again(lookup, &ping->failure)) {
            lookup_fail(lookup, &ping->failure);
        }
    }
    site->pinging = false;
    site->delay = MIN(MAX(2 * site->delay, PING_DELAY_MIN), PING_DELAY_MAX);
    timer_set(node, &site->timer, node->now + site->delay);
    site_put(site);
}

static void start_ping(struct task *task)
{
    struct name_site *site = container_of(task, struct name_site, task);
    site->pinging = true;
    site->ping.done = after_ping;
    peers_ping(site->sponsor->node, site->address, &site->ping);
}

static void post_ping(struct timer *timer)
{
    struct name_site *site = container_of(timer, struct name_site, timer);
    control_post(site->sponsor->node, &site->task);
}

static struct name_site *site_new(struct client *sponsor, const char *address, uint64_t delay)
{
    struct node *node = sponsor->node;
    struct name_site *site = calloc(1, sizeof(*site));
    if (!site)
        return NULL;
    snprintf(site->address, sizeof(site->address), "%s", address);
    HASH_ADD_STR(node->names.sites, address, site);
    if (!site->hh.tbl) {
        free(site);
        return NULL;
    }
    site->sponsor = client_ref(sponsor);
    sponsor->names.site_count++;
    list_init(&site->lookups);
    task_init(&site->task, start_ping);
    site->timer.fire = post_ping;
    timer_set(node, &site->timer, node->now + delay);
    return site;
}

static void seek_at_site(struct lookup *lookup, uint64_t delay)
{
    struct client *client = lookup->client;
    HASH_FIND_STR(client->node->names.sites, lookup->address, lookup->site);
    if (!lookup->site && client->names.site_count == CLIENT_SITES_MAX) {
        struct failure failure;
        failure_set(&failure, CAUSE_QUOTA, "this client is dialling %u nodes for names; wait for some",
                    CLIENT_SITES_MAX);
        lookup_fail(lookup, &failure);
    } else if (lookup->site || (lookup->site = site_new(client, lookup->address, delay))) {
        list_append(&lookup->site->lookups, &lookup->in_host);
    } else {
        lookup_refuse(lookup, CAUSE_NO_MEMORY);
    }
}

static void seek(struct lookup *lookup)
{
    struct node *node = lookup->client->node;
    if (!*lookup->address || strcmp(lookup->address, node->advertise) == 0) {
        seek_here(lookup);
        return;
    }
    /* Only a peer's own word or a ping says who is at an address. A token may lie. */
    list_for_each (struct link, link, &node->links, in_node) {
        if (link->state == LINK_UP && (strcmp(lookup->address, link->address) == 0 ||
                                       strcmp(lookup->address, link->ledger.names.alias) == 0)) {
            seek_on_link(lookup, link);
            return;
        }
    }
    seek_at_site(lookup, 0);
}

static void begin_last_look(struct lookup *lookup)
{
    struct node *node = lookup->client->node;
    lookup->last_look = true;
    timer_set(node, &lookup->timer, node->now + node->options.peer_timeout);
}

static void on_time_up(struct timer *timer)
{
    struct lookup *lookup = container_of(timer, struct lookup, timer);
    if (!lookup->last_look) {
        begin_last_look(lookup);
        if (lookup->link)
            ask_peer(lookup);
        else if (!lookup->site)
            seeker_conclude(&lookup->seeker);
    } else if (lookup->link || lookup->site) {
        struct failure failure;
        set_unreachable(&failure, lookup->address, "no answer in time", CHECK_THE_PEER);
        lookup_fail(lookup, &failure);
    } else {
        lookup_refuse(lookup, CAUSE_NAME_UNKNOWN);
    }
}

static int check_lookup(const struct call *call, struct name_key *key, struct failure *failure)
{
    const Ctl__Lookup *body = call->body->lookup;
    const char *problem = key_of_client(key, call->client, body->name);
    struct address address;
    if (problem)
        return failure_set(failure, CAUSE_INVALID, "%s", problem);
    if (*body->address && (strlen(body->address) >= ADDRESS_MAX || address_parse(body->address, &address) ||
                           !address.port || address_is_wildcard(&address)))
        return failure_set(
            failure, CAUSE_INVALID,
            "what stands before the first slash has a colon, but is not a node's address; write "
            "HOST:PORT/name, such as node1:7471/name or [::1]:7471/name");
    if (call->client->names.lookup_count == CLIENT_LOOKUPS_MAX)
        return failure_set(failure, CAUSE_QUOTA, "this client has its limit of %u lookups; wait for some",
                           CLIENT_LOOKUPS_MAX);
    return 0;
}

void call_lookup(const struct call *call)
{
    struct client *client = call->client;
    struct node *node = client->node;
    struct name_key key;
    struct failure failure;
    if (check_lookup(call, &key, &failure) < 0) {
        reply_failure(client, call->serial, &failure);
        return;
    }
    struct lookup *lookup = malloc(sizeof(*lookup));
    if (!lookup) {
        reply_cause(client, call->serial, CAUSE_NO_MEMORY);
        return;
    }
    *lookup = (struct lookup){.client = client,
                              .call_serial = call->serial,
                              .serial = ++node->names.last_serial,
                              .key = key,
                              .timer.fire = on_time_up,
                              .seeker.found = on_found};
    snprintf(lookup->address, sizeof(lookup->address), "%s", call->body->lookup->address);
    list_init(&lookup->in_host);
    list_append(&client->names.lookups, &lookup->in_client);
    client->names.lookup_count++;
    int32_t wait_ms = call->body->lookup->wait_ms;
    if (wait_ms == 0)
        begin_last_look(lookup);
    else if (wait_ms > 0)
        timer_set(node, &lookup->timer, node->now + wait_ms * MILLISECOND);
    seek(lookup);
}

void names_init_client(struct client *client)
{
    list_init(&client->names.published);
    list_init(&client->names.lookups);
}

void names_drop_client(struct client *client)
{
    list_for_each (struct lookup, lookup, &client->names.lookups, in_client)
        lookup_free(lookup);
    table_drop_client(client);
}

void names_init_link(struct link *link)
{
    list_init(&link->ledger.names.lookups);
}

/* Each side forgets the other's lookups, and repeats its own. */
void names_link_connected(struct link *link)
{
    inquirers_drop(link);
    list_for_each (struct lookup, lookup, &link->ledger.names.lookups, in_host)
        ask_peer(lookup);
}

/* Another daemon may come up at the address, so it is pinged anew. */
void names_link_ended(struct link *link)
{
    inquirers_drop(link);
    if (link->state != LINK_DOWN)
        return;
    link->ledger.names.alias[0] = '\0';
    list_for_each (struct lookup, lookup, &link->ledger.names.lookups, in_host) {
        leave_host(lookup);
        if (may_try_again(lookup, &link->failure))
            seek_at_site(lookup, PING_DELAY_MAX);
        else
            lookup_fail(lookup, &link->failure);
    }
}

static void receive_named(struct link *link, const Peer__Named *named)
{
    list_for_each (struct lookup, lookup, &link->ledger.names.lookups, in_host) {
        if (lookup->serial != named->serial)
            continue;
        if (!lookup->last_look) /* else a second question may be on its way, and is withdrawn */
            leave_host(lookup);
        if (named->cause)
            lookup_refuse(lookup, named->cause);
        else
            lookup_succeed(lookup, &(struct name_value){named->kind, named->value});
        return;
    }
}

bool names_receive(struct link *link, const Peer__Message *message)
{
    if (message->body_case == PEER__MESSAGE__BODY_LOOKUP)
        return inquirer_ask(link, message->lookup);
    if (message->body_case == PEER__MESSAGE__BODY_WITHDRAW)
        inquirer_withdraw(link, message->withdraw->serial);
    else if (message->named->value.len <= NAME_VALUE_MAX && message->named->cause != CAUSE_RETRY)
        receive_named(link, message->named);
    else
        return false;
    return true;
}
