#include "daemon/monitor/visits.h"

#include <stdio.h>

#include "daemon/control/client.h"
#include "daemon/control/json.h"
#include "daemon/monitor/monitor.h"
#include "daemon/peers/link.h"
#include "proto/hash.h"
#include "proto/text.h"

#define TELL_EVERY (500 * MILLISECOND)
#define VISITS_TOLD_MAX 128U /* in one message; the rest wait for the next */
#define VISITS_MAX 1024U /* in a table; a new one takes the place of the one that has been quiet longest */

struct visit {
    struct visit_key {
        struct node_id peer;
        uint64_t uid;
        char job[sizeof(((struct client *)0)->job)];
    } key;
    char address[ADDRESS_MAX];
    uint64_t bytes;
    UT_hash_handle hh;
};

static void forget(struct visit **table, struct visit *visit)
{
    HASH_DEL(*table, visit);
    free(visit);
}

static void forget_all(struct visit **table)
{
    struct visit *visit = *table;
    HASH_CLEAR(hh, *table);
    for (struct visit *next; visit; visit = next) {
        next = visit->hh.next;
        free(visit);
    }
}

/* A new visit goes to the table's end. */
static void add(struct visit **table, const struct link *link, const struct visit_key *key, uint64_t bytes)
{
    struct visit *visit;
    HASH_FIND(hh, *table, key, sizeof(*key), visit);
    if (visit) {
        visit->bytes += bytes;
        return;
    }
    if (HASH_COUNT(*table) >= VISITS_MAX)
        forget(table, *table);
    if (!(visit = malloc(sizeof(*visit))))
        return;
    *visit = (struct visit){.key = *key, .bytes = bytes};
    snprintf(visit->address, sizeof(visit->address), "%s", link->address);
    HASH_ADD(hh, *table, key, sizeof(*key), visit);
    if (!visit->hh.tbl)
        free(visit);
}

static void tell(struct timer *timer)
{
    struct link *link = container_of(timer, struct link, ledger.visits.timer);
    struct untold_visits *untold = &link->ledger.visits;
    Peer__Visit entries[VISITS_TOLD_MAX], *pointers[VISITS_TOLD_MAX];
    Peer__Visits message = PEER__VISITS__INIT;
    message.visits = pointers;
    for (struct visit *visit = untold->table; visit && message.n_visits < VISITS_TOLD_MAX;
         visit = visit->hh.next) {
        Peer__Visit *entry = pointers[message.n_visits] = &entries[message.n_visits];
        peer__visit__init(entry);
        entry->job = visit->key.job;
        entry->uid = (uint32_t)visit->key.uid;
        entry->bytes = visit->bytes;
        message.n_visits++;
    }
    ledger_send(link, PEER__MESSAGE__BODY_VISITS, &message.base);
    for (size_t i = 0; i < message.n_visits && untold->table; i++)
        forget(&untold->table, untold->table); // NOLINT(clang-analyzer-unix.Malloc): it moves the head on
    if (untold->table)
        timer_set(link->node, timer, link->node->now + TELL_EVERY);
}

void visits_count(struct link *link, const struct client *client, uint64_t bytes)
{
    struct untold_visits *untold = &link->ledger.visits;
    if (link->state != LINK_UP || !bytes)
        return;
    struct visit_key key = {.uid = client->uid};
    memcpy(key.job, client->job, strlen(client->job));
    add(&untold->table, link, &key, bytes);
    if (!timer_is_set(&untold->timer)) {
        untold->timer.fire = tell;
        timer_set(link->node, &untold->timer, link->node->now + TELL_EVERY);
    }
}

void visits_link_ended(struct link *link)
{
    timer_clear(link->node, &link->ledger.visits.timer);
    forget_all(&link->ledger.visits.table);
}

void visits_receive(struct link *link, const Peer__Visits *visits)
{
    struct visit **table = &link->node->monitor->visitors;
    for (size_t i = 0; i < MIN(visits->n_visits, VISITS_TOLD_MAX); i++) {
        struct visit_key key = {link->id, visits->visits[i]->uid, ""};
        text_clean(key.job, sizeof(key.job), visits->visits[i]->job);
        uint64_t bytes = visits->visits[i]->bytes;
        struct visit *known;
        HASH_FIND(hh, *table, &key, sizeof(key), known);
        if (known) {
            bytes += known->bytes;
            forget(table, known);
        }
        add(table, link, &key, bytes);
    }
}

json_t *visits_report(const struct node *node)
{
    json_t *rows = json_array();
    for (const struct visit *visit = node->monitor->visitors; visit; visit = visit->hh.next) {
        json_t *row = json_pack("{ss so so}", "job", visit->key.job, "peer",
                                json_text_or_null(visit->address), "node", json_node_name(&visit->key.peer));
        json_set_number(row, "uid", visit->key.uid);
        json_set_number(row, "bytes", visit->bytes);
        json_array_append_new(rows, row);
    }
    return rows;
}

void visits_close(struct node *node)
{
    forget_all(&node->monitor->visitors);
}
